"""The target for the compiled hash of categories. The other library is scikit-learn."""

import numpy as np

from raydata_feed import _native
from raydata_feed.columns.buffers import running_total


def bucket(value, buckets):
    from sklearn.utils import murmurhash3_32

    key = value if isinstance(value, bytes) else str(value).encode()
    return 0 if value is None or not key else 1 + murmurhash3_32(key, positive=True) % (buckets - 1)


def check_categories(case):
    buckets, count = case.choice([2, 1000, 1 << 32]), case.choice([1, 40])
    values, out = [case.randbytes(case.randrange(20)) for _ in range(count)], np.empty(count, np.int64)
    data, offsets = np.frombuffer(b"".join(values), np.uint8).copy(), running_total(list(map(len, values)))
    _native.bucket_bytes(data, offsets, buckets, out)
    assert out.tolist() == [bucket(value, buckets) for value in values]

    bits = np.array([case.getrandbits(case.choice([1, 9, 40, 64])) for _ in range(count)], np.uint64)
    for numbers in (bits, bits.view(np.int64)):
        _native.bucket_integers(numbers, numbers.dtype.kind == "i", buckets, out)
        assert out.tolist() == [bucket(number, buckets) for number in numbers.tolist()]

    offsets[case.randrange(count + 1)] = case.choice([-1, len(data) + 1, 1 << 62])
    try:
        _native.bucket_bytes(data, offsets, buckets, out)
    except ValueError:
        case.counts.update(refused=1, rows=3 * count)
    else:
        raise AssertionError("a value outside the data was hashed")
