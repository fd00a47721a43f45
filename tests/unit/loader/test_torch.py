import traceback
from collections import OrderedDict, UserDict, namedtuple

import numpy as np
import pytest

import raydata_feed as rf

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("error:.*writ")

ROWS = [
    {"x": np.full(2, n, np.float32), "n": n, "flag": n > 0, "text": "a" * n, "tokens": [n] * (n + 1)} for n in range(4)
]


def test_tensors(mode):
    with rf.load(rf.from_items(ROWS).batch(2), format="torch", mode=mode, readers=1) as loader:
        first, second = loader
    first["x"].zero_()
    assert [second[name].dtype for name in ("x", "n", "flag")] == [torch.float32, torch.int64, torch.bool]
    assert (second["x"].tolist(), second["text"]) == ([[2, 2], [3, 3]], ["aa", "aaa"])
    assert [tokens.sum().item() for tokens in second["tokens"]] == [6, 12]


def test_a_missing_integer_is_an_error_at_its_step():
    with rf.load(rf.from_arrays({"n": [1, 2, 3, None]}).batch(2), format="torch") as loader:
        with pytest.raises(rf.FeedError, match=r"'n'.*default"):
            list(loader)
        assert loader.step == 1


@pytest.mark.parametrize(
    "device", ["meta", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]
)
def test_batches_arrive_on_the_device(device):
    with rf.load(rf.from_items(ROWS).batch(2).map(lambda b: (b["x"], b["text"])), format="torch", device=device) as it:
        batches = list(it)
    assert [(x.device.type, x.shape, len(text)) for x, text in batches] == [(device, (2, 2), 2)] * 2
    assert device == "meta" or batches[1][0].tolist() == [[2, 2], [3, 3]]
    with pytest.raises(ValueError, match="format='torch'"):
        rf.load(rf.range(2), device=device)


class Wrapped(torch.utils.data.IterableDataset):
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        return iter(self.inner)


@pytest.mark.parametrize("wrap", [Wrapped, lambda inner: inner])
def test_a_data_loader_never_repeats_rows(wrap):
    data = rf.range(6).batch(2)
    with rf.load(data) as loader:
        for inner in (data, loader):
            with pytest.raises(rf.FeedError, match="num_workers=0") as raised:
                list(torch.utils.data.DataLoader(wrap(inner), batch_size=None, num_workers=2))
            traceback.clear_frames(raised.tb)  # left to the garbage collector, torch's workers take 10 s to end
            batches = torch.utils.data.DataLoader(wrap(inner), batch_size=None)
            assert [batch["id"].tolist() for batch in batches] == [[0, 1], [2, 3], [4, 5]]


def test_tensors_in_any_container_reach_the_device():
    pair = namedtuple("pair", "tokens more")
    data = rf.range(2).batch(2).map(lambda b: pair(UserDict(ids=b["id"]), OrderedDict(x=torch.ones(2))))
    with rf.load(data, format="torch", device="meta") as loader:
        (batch,) = loader
    assert (type(batch), type(batch.tokens), type(batch.more)) == (pair, UserDict, OrderedDict)
    assert batch.tokens["ids"].is_meta and batch.more["x"].is_meta


def test_a_data_loaders_argument_gets_its_counterpart():
    with pytest.raises(TypeError, match=r"'num_workers'\. Pass readers="):
        rf.load(rf.range(2), num_workers=2)
