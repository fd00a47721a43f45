"""The functions that start a pipeline."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from numpy.typing import DTypeLike

from raydata_feed.api.dataset import Dataset
from raydata_feed.api.queues import Queue
from raydata_feed.formats.csv.options import Options
from raydata_feed.formats.csv.source import CsvSource
from raydata_feed.formats.file_source import OnError
from raydata_feed.formats.fixed_length import FixedLengthSource
from raydata_feed.formats.image_folder import ImageFolderSource
from raydata_feed.formats.jsonl.source import JsonlSource
from raydata_feed.formats.live import GeneratorSource, QueueSource
from raydata_feed.formats.memory import ArraySource, ItemSource, RangeSource
from raydata_feed.formats.parquet.source import ParquetSource
from raydata_feed.formats.text import TextSource
from raydata_feed.formats.tfrecord.features import Feature
from raydata_feed.formats.tfrecord.source import TFRecordSource
from raydata_feed.formats.webdataset.source import WebDatasetSource
from raydata_feed.plan.pipeline import Pipeline
from raydata_feed.storage.listing import FileSystem, Paths, located


def read_tfrecord(
    paths: Paths,
    features: Mapping[str, Feature] | None = None,
    sequence_features: Mapping[str, Feature] | None = None,
    raw: bool = False,
    *,
    scan: bool = True,
    on_error: OnError = "raise",
    key_column: str | None = None,
    filesystem: FileSystem | None = None,
) -> Dataset:
    """Reads TFRecord files, plain or compressed, checking both CRCs of every record.

    Without `features` and `sequence_features`, they are inferred: from all of the data up to 64 MiB, and otherwise
    from its first records. `raw=True` gives each record's bytes in the column `record`. `scan=False` shuffles large
    files without first scanning them for record boundaries.
    """
    source = TFRecordSource(
        located(paths, filesystem),
        features,
        sequence_features,
        raw,
        on_error=on_error,
        key_column=key_column,
        scan=scan,
    )
    return Dataset(Pipeline(source))


def read_parquet(
    paths: Paths,
    *,
    columns: Sequence[str] | None = None,
    types: Mapping[str, object] | Sequence[object] | None = None,
    defaults: Mapping[str, object] | Sequence[object] | None = None,
    on_error: OnError = "raise",
    key_column: str | None = None,
    filesystem: FileSystem | None = None,
) -> Dataset:
    """Reads Parquet files under one schema, with a column for each `key=value` folder. Only `columns` are read.

    `defaults` gives, by column, the value for a null and for a file that lacks the column. `types` gives a column's
    type where the sampled files do not show it. Of a Delta table, the live files are read.
    """
    source = ParquetSource(
        located(paths, filesystem), columns, defaults, types=types, on_error=on_error, key_column=key_column
    )
    return Dataset(Pipeline(source))


def read_webdataset(
    paths: Paths,
    *,
    columns: Sequence[str] | None = None,
    raw: bool = False,
    scan: bool = True,
    on_error: OnError = "raise",
    key_column: str | None = None,
    filesystem: FileSystem | None = None,
) -> Dataset:
    """Reads plain or compressed tar files, as a row for each sample: `__key__` and a column for each extension.

    Members are bytes, but `.cls` is an integer, `.txt` and `.json` are text, and `.gz` is unzipped, unless `raw`.
    """
    source = WebDatasetSource(
        located(paths, filesystem), columns, raw, on_error=on_error, key_column=key_column, scan=scan
    )
    return Dataset(Pipeline(source))


def read_images(
    root: Paths,
    classes: Sequence[str] | None = None,
    *,
    on_error: OnError = "raise",
    key_column: str | None = None,
    filesystem: FileSystem | None = None,
) -> Dataset:
    """Reads a folder with a folder for each class, as the columns `image` (the file's bytes), `label` and `path`.

    A label is the folder's index in `classes`, by default the sorted folder names. `path` is relative to `root`.
    Several roots share their classes. An image that a glob or list names has the class of the folder it lies in.
    """
    source = ImageFolderSource(located(root, filesystem), classes, on_error=on_error, key_column=key_column)
    return Dataset(Pipeline(source))


def read_text(
    paths: Paths,
    *,
    skip_header_lines: int = 0,
    encoding: str = "utf-8",
    split_on_cr: bool | None = None,
    on_error: OnError = "raise",
    key_column: str | None = None,
    filesystem: FileSystem | None = None,
) -> Dataset:
    """Reads each line, without its end, into the column `text`. `skip_header_lines` applies to each file.

    Lines end in LF or CRLF. A lone CR ends one too if `split_on_cr`, which by default holds for files with no LF.
    """
    source = TextSource(
        located(paths, filesystem),
        skip_header_lines=skip_header_lines,
        encoding=encoding,
        split_on_cr=split_on_cr,
        on_error=on_error,
        key_column=key_column,
    )
    return Dataset(Pipeline(source))


def read_jsonl(
    paths: Paths,
    *,
    columns: Sequence[str] | None = None,
    types: Mapping[str, Any] | Sequence[Any] | None = None,
    defaults: Mapping[str, Any] | Sequence[Any] | None = None,
    on_error: OnError = "raise",
    key_column: str | None = None,
    filesystem: FileSystem | None = None,
) -> Dataset:
    """Reads JSON Lines or JSON arrays: a row for each object, and a column for each key, or for each of `columns`.

    Keys and types that `types` does not give are inferred: from all of the data up to 64 MiB, and otherwise from its
    first lines. Nested values come as `json.loads` gives them, but lists of numbers are arrays. A key that is absent or
    null takes its value from `defaults`, or else is missing.
    """
    source = JsonlSource(
        located(paths, filesystem),
        columns=columns,
        types=types,
        defaults=defaults,
        on_error=on_error,
        key_column=key_column,
    )
    return Dataset(Pipeline(source))


def read_fixed_length(
    paths: Paths,
    dtype: DTypeLike,
    header_bytes: int = 0,
    footer_bytes: int = 0,
    *,
    on_error: OnError = "raise",
    key_column: str | None = None,
    filesystem: FileSystem | None = None,
) -> Dataset:
    """Reads records of one numpy dtype: a column for each field, or the column `item` if it has no fields.

    Each file has its own header and footer, counted after decompression. A partial record is an error.
    """
    source = FixedLengthSource(
        located(paths, filesystem), dtype, header_bytes, footer_bytes, on_error=on_error, key_column=key_column
    )
    return Dataset(Pipeline(source))


def read_csv(
    paths: Paths,
    *,
    names: Sequence[str] | None = None,
    header: bool | None = None,
    columns: Sequence[str] | None = None,
    types: Mapping[str, Any] | Sequence[Any] | None = None,
    defaults: Mapping[str, Any] | Sequence[Any] | None = None,
    na_values: str | float | Sequence[str | float] | None = None,
    delimiter: str | None = None,
    quote: str | None = "auto",
    decimal: str | None = None,
    thousands: str | None = None,
    skip_rows: int | None = None,
    trim: bool | None = None,
    encoding: str = "utf-8",
    scan: bool = True,
    on_error: OnError = "raise",
    key_column: str | None = None,
    filesystem: FileSystem | None = None,
) -> Dataset:
    """Reads CSV or TSV files, plain or compressed, matching their columns by name.

    `names` or `header=False` is for files with no header, and `columns` selects. `types` and `defaults` are dicts by
    name, or lists with one entry a column. The delimiter, titles, types and the spelling of numbers are worked out from
    the files unless given. Where a file is ambiguous, or a later value does not fit, a DataError names the fix.
    """
    options = Options(
        names, header, columns, types, defaults, na_values,
        delimiter, quote, decimal, thousands, skip_rows, trim, encoding, scan,
    )  # fmt: skip
    source = CsvSource(located(paths, filesystem), options, on_error=on_error, key_column=key_column)
    return Dataset(Pipeline(source))


def from_arrays(arrays: Any) -> Dataset:
    """The rows of a dict of arrays or of a pyarrow.Table. A bare array gives the column `item`. The data is copied."""
    return Dataset(Pipeline(ArraySource(arrays)))


def from_items(items: Iterable[Any]) -> Dataset:
    """A row for each dict of a list. Bare values or arrays give the column `item`. The data is copied."""
    return Dataset(Pipeline(ItemSource(items)))


def from_generator(fn: Callable[[], Iterable[Any]]) -> Dataset:
    """The rows that `fn()` yields, as for `from_items`. One reader calls it once an epoch. It cannot be resumed."""
    return Dataset(Pipeline(GeneratorSource(fn)))


def from_queue(queue: Queue) -> Dataset:
    """The items of a queue, as rows, until it is closed and empty. Those that no trainer is handed go back to it."""
    if not isinstance(queue, Queue):
        raise TypeError(f"from_queue takes an rf.FIFOQueue or rf.RandomShuffleQueue, not a {type(queue).__name__}")
    return Dataset(Pipeline(QueueSource(queue)))


def range(n: int) -> Dataset:
    """Rows with the column `id`, from 0 to `n - 1`."""
    return Dataset(Pipeline(RangeSource(n)))
