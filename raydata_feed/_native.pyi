from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

# shuffle.c
def permute(key: int, out: NDArray[np.uint32], /) -> None: ...

# gather.c
def gather_column(
    batches: tuple[tuple[object, object], ...],
    index: int,
    order: NDArray[np.uint32],
    chunk_rows: int,
    past_cache: bool,
    allocate: Callable[[int], pa.Buffer],
    /,
) -> list[pa.Buffer] | None:
    """One column of exported batches, in `order`: each chunk's offsets, if it has any, then each one's items.

    None unless the values are numbers, tensors, ragged rows of either, text or bytes, with nothing missing.
    """

# values.c
def make_dicts(columns: dict[str, list[Any]], count: int, /) -> list[dict[str, Any]]: ...
def make_strings(data: object, offsets: NDArray[np.int64], /) -> list[str]: ...
def pack_strings(
    values: tuple[str, ...], offsets: NDArray[np.int64], allocate: Callable[[int], pa.Buffer], /
) -> pa.Buffer: ...
def pack_numbers(values: list[Any], floats: bool, out: NDArray[Any], /) -> bool:
    """Fills float64 or int64 `out`, and returns True, if all the values are plain floats, or plain ints that fit."""

# json_values.c
def load_json(data: object, offsets: NDArray[np.int64], loads: Callable[[bytes], Any], /) -> list[Any]:
    """The value of each run of JSON, or None for an empty run. `loads` gets those that are unusual or malformed."""

def dump_json(values: list[Any], plain: Callable[[Any], Any], /) -> tuple[bytes, bytes] | None:
    """The offsets and text of the values' JSON, with no text for None; or None if JSON cannot hold them.

    `plain` is given any value of another type, and returns one to write in its place, or else None.
    """

# collector.c
class Collector:
    """`widths` has the item size of each dtype whose arrays it joins, and `sizes` the types that need no `keep`."""

    def __new__(
        cls,
        names: tuple[str, ...],
        ndarray: type,
        widths: dict[np.dtype[Any], int],
        sizes: dict[Any, int],
        keep: Callable[[Any], tuple[Any, int]] | None,
        expected_rows: int,
        /,
    ) -> Collector: ...
    def add(self, row: object, /) -> int | None:
        """The row's size; or None, with nothing added, unless it is a plain dict with the names for keys."""

    def columns(self) -> list[tuple[int, np.dtype[Any] | None, int, bytearray, bytearray, list[Any]]]:
        """For each: the count, dtype, rank, items and shapes of the arrays that it starts with; then the rest."""

# mixing.c
def schedule(weights: NDArray[np.int64], counts: NDArray[np.int64], out: NDArray[np.int32], /) -> None: ...
def first_fit(sizes: NDArray[np.int64], room: int, out: NDArray[np.int64], /) -> None: ...

# categories.c
def bucket_bytes(data: object, offsets: NDArray[np.int64], buckets: int, out: NDArray[np.int64], /) -> None: ...
def bucket_integers(values: NDArray[Any], signed: bool, buckets: int, out: NDArray[np.int64], /) -> None: ...

# padding.c
def pad_runs(
    data: object, starts: NDArray[np.int64], stops: NDArray[np.int64], blank: object, out: object, /
) -> None: ...

# framing.c
def find_tfrecord_end(data: NDArray[np.uint8], file_end: int, /) -> int: ...
def frame_tfrecords(
    data: NDArray[np.uint8],
    spans: NDArray[np.int64],
    outcomes: NDArray[np.int64],
    starts: NDArray[np.int64],
    stops: NDArray[np.int64],
    damaged: NDArray[np.bool_],
    /,
) -> int: ...
def join_ranges(
    data: NDArray[np.uint8], starts: NDArray[np.int64], stops: NDArray[np.int64], out: memoryview, /
) -> None: ...
def masked_crc32c(data: bytes, by_table: bool = False, /) -> int: ...
def read_ranges(paths: bytes, ranges: NDArray[np.int64], out: NDArray[np.uint8], /) -> tuple[int, int]: ...

# lines.c
def check_utf8(
    data: NDArray[np.uint8], starts: NDArray[np.int64], stops: NDArray[np.int64], out: NDArray[np.bool_], /
) -> None: ...
def frame_lines(
    data: NDArray[np.uint8],
    spans: NDArray[np.int64],
    outcomes: NDArray[np.int64],
    split_on_cr: bool,
    limit: int,
    in_arrays: bool = False,
    /,
) -> tuple[bytes, bytes]: ...
def parse_json_lines(
    plan: NDArray[np.int64],
    keys: bytes,
    data: NDArray[np.uint8],
    starts: NDArray[np.int64],
    stops: NDArray[np.int64],
    outcomes: NDArray[np.int64],
    rooms: tuple[pa.Buffer | None, ...],
    in_arrays: bool,
    /,
) -> list[tuple[bytes, bytes, bytes | int]]:
    """Each node's flags, values and text. Text that fits the node's room is written there, and its size returned."""

# csv.c. A dialect is (delimiter, quote or -1).
# A column is (kind, bytes a value, inferred, decimal mark, thousands mark, format, markers); see csv.h.
def count_csv_values(
    column: tuple[int, int, bool, int, bytes, bytes, bytes], data: pa.Buffer, offsets: NDArray[np.int64], /
) -> int: ...
def frame_csv(
    dialect: tuple[int, int],
    multiline: bool,
    limit: int,
    data: NDArray[np.uint8],
    spans: NDArray[np.int64],
    outcomes: NDArray[np.int64],
    starts: NDArray[np.int64],
    stops: NDArray[np.int64],
    /,
) -> int:
    """Returns the number of records, or -1 if `starts` and `stops` are too short for them."""

def join_csv_text(
    dialect: tuple[int, int],
    data: NDArray[np.uint8],
    places: NDArray[np.int64],
    offsets: NDArray[np.int64],
    out: pa.Buffer,
    /,
) -> None: ...
def parse_csv(
    dialect: tuple[int, int],
    columns: tuple[tuple[int, int, bool, int, bytes, bytes, bytes], ...],
    layouts: tuple[tuple[bytes, int, int, int, bool, bytes, bool], ...],
    data: NDArray[np.uint8],
    records: NDArray[np.int64],
    values: tuple[pa.Buffer, ...],
    missing: NDArray[np.bool_],
    results: NDArray[np.int32],
    /,
) -> int:
    """Returns the number of rows. A text column's values are places for `join_csv_text`.

    A layout is (targets, width, most, body, trim, header, doubts_quotes). `records` has four rows: starts, stops,
    offsets and layouts. `results` gets two: each record's outcome, and the field at fault.
    """

def split_csv(dialect: tuple[int, int], record: bytes, /) -> list[bytes]: ...

# tar.c
def frame_tar(
    data: NDArray[np.uint8], spans: NDArray[np.int64], outcomes: NDArray[np.int64], records: NDArray[np.int64], /
) -> int: ...
def seek_tar_samples(data: NDArray[np.uint8], walks: NDArray[np.int64], /) -> int: ...
def list_tar_members(
    data: NDArray[np.uint8],
    starts: NDArray[np.int64],
    stops: NDArray[np.int64],
    members: NDArray[np.int64],
    names: NDArray[np.uint8],
    problems: NDArray[np.uint8],
    /,
) -> int: ...

# jpeg.c
def walk_jpeg_scan(
    data: bytes,
    bit: int,
    count: int,
    tables: NDArray[np.uint16],
    slots: bytes,
    first: int,
    last: int,
    refining: bool,
    nonzero: NDArray[np.uint64],
    /,
) -> tuple[int, int]:
    """Passes over up to `count` units of a scan from `bit`. Returns how many are whole, and the bit after the last.

    `data` has no markers or stuffed bytes. `tables` are Huffman look-ups by 16 bits, and `slots` names a DC and an AC
    table for each block of a unit. The scan holds coefficients `first` to `last`. Where `first` is not 0, `nonzero`
    has a bit for each coefficient of each block, and is kept up to date.
    """

# jpeg_crop.c
def crop_jpeg(
    data: memoryview, top: int, left: int, height: int, width: int, /
) -> tuple[bytes, int, int, int, int] | None:
    """A JPEG of the blocks around that part, and its own top, left, height and width in the image.

    None unless the file is plain (jpeg_header.h) and its scan has just the image's blocks. The part has no say in that.
    """

# jpeg_pixels.c
def decode_jpeg_part(data: memoryview, top: int, left: int, height: int, width: int, /) -> bytes | None:
    """That part's grey or RGB pixels. None as for `crop_jpeg`, and for 4:4:0, a width under 5, or no AVX2."""

# png.c
def unfilter_png(lines: memoryview, size: int, pixel_bytes: int, out: NDArray[np.uint8], /) -> bool:
    """Undoes the filters of lines of `size` bytes, each after its filter's number. False if one is unknown."""

# parquet.c
def find_row_groups(footer: memoryview, places: NDArray[np.int64], /) -> int:
    """Finds where the list of row groups starts, where each starts, and where the last ends.

    Returns the number of these places, or 0 if the footer is damaged or there is no room for them.
    """

# example.c
def parse_examples(
    plan: tuple[tuple[bytes, int, int, bytes, bool, bool, bool, bool], ...],
    data: object,
    starts: NDArray[np.int64],
    stops: NDArray[np.int64],
    exhaustive: bool,
    skip: bool,
    allocate: Callable[[int], pa.Buffer],
    /,
) -> tuple[int, list[pa.Buffer], list[int], list[tuple[int, int, bytes, int, int, int]]]:
    """Returns the number of rows, the buffers, the place of each direct column in the first buffer, and the faults.

    A column of the plan is (key, kind, values a cell or -1, default as a Feature, listed, text, nullable, direct).
    After the first buffer come the validity bits of the nullable direct columns, then the other columns' buffers,
    outermost first. A fault is (record, problem, key, listed, found, element). Without `skip`, a fault leaves the
    buffers incomplete.
    """
