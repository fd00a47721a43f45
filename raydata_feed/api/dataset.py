"""The Dataset: an immutable description of a pipeline."""

from __future__ import annotations

import contextlib
import datetime
import itertools
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import pyarrow as pa
from numpy.typing import DTypeLike

from raydata_feed import checks
from raydata_feed.api import looking, showing, splitting
from raydata_feed.api.columns import listed, renamed, selected, then_checked
from raydata_feed.api.feed import Feed
from raydata_feed.api.shared_records import leaves
from raydata_feed.columns.origin import Rows
from raydata_feed.formats.file_source import OnError
from raydata_feed.formats.image_folder import ImageFolderSource
from raydata_feed.formats.live import QueueSource
from raydata_feed.formats.tfrecord.features import Feature
from raydata_feed.loader.loader import next_start
from raydata_feed.plan.checkpoint import Checkpoint
from raydata_feed.plan.identity import identify
from raydata_feed.plan.labelling import check_not_labelled, with_loss_masks
from raydata_feed.plan.pipeline import Mixture, Pipeline
from raydata_feed.plan.program import compile_pipeline
from raydata_feed.reader.reader import Reader
from raydata_feed.reader.tasks.survey import survey
from raydata_feed.runtimes import launchers
from raydata_feed.runtimes.prepared_loaders import refuse_if_prepared
from raydata_feed.stages.cast import Cast
from raydata_feed.stages.column_stage import ColumnStage
from raydata_feed.stages.custom import Apply
from raydata_feed.stages.custom import Stage as CustomStage
from raydata_feed.stages.decode_raw import DecodeRaw
from raydata_feed.stages.flat_map import FlatMap
from raydata_feed.stages.functions import Filter, Map, MapBatches, RandomMap
from raydata_feed.stages.hash import Hash
from raydata_feed.stages.images.crops import Cropping, Interpolation
from raydata_feed.stages.images.decode import DecodeImage
from raydata_feed.stages.images.finishing import Finish, Layout, PerChannel
from raydata_feed.stages.load_files import LoadFiles
from raydata_feed.stages.order import CACHE_BYTES, Batch, Cache, Remainder, Shuffle, cache_folder
from raydata_feed.stages.padding import CheckLengths, Padding, Shapes
from raydata_feed.stages.parse_example import ParseExample
from raydata_feed.stages.slices import Skip, Slice, Take
from raydata_feed.stages.stack import Stack
from raydata_feed.stages.stage import Stage
from raydata_feed.stages.text.bucket import Bucket
from raydata_feed.stages.text.causal_lm import CausalLM
from raydata_feed.stages.text.pack import Pack, Token, TooLong
from raydata_feed.stages.text.tokenize import Tokenize
from raydata_feed.stages.text.tokenize_chat import GivenTools, TokenizeChat
from raydata_feed.storage.listing import FileSystem, Path

TABLE_ROWS = 256


class Dataset:
    """A source and its stages. Each method returns a new dataset, and nothing is decoded until one is iterated or fed.

    A row is a dict of column names to values. A class given in place of a function is built once for each reader.
    """

    def __init__(self, pipeline: Pipeline):
        launchers.allow_in_data_loader(Dataset)
        self.pipeline = pipeline
        self._passes = itertools.count()
        self._reached = Checkpoint()  # by the latest pass, if a schedule of weights must go on from there

    def map(self, fn: Callable[..., Any]) -> Dataset:
        """Replaces each row with `fn(row)`. After `batch`, `fn` gets a whole batch, in the trainer's process."""
        return self._then(Map(fn))

    def random_map(self, fn: Callable[..., Any], *, seed: int | None = None) -> Dataset:
        """Replaces each row with `fn(row, rng)`. The numpy Generator depends on the seed, epoch and row alone."""
        return self._then(RandomMap(fn, seed))

    def filter(self, fn: Callable[..., Any]) -> Dataset:
        """Keeps the rows for which `fn(row)` is true."""
        return self._then(Filter(fn))

    def map_batches(self, fn: Callable[..., Any], *, format: str = "numpy") -> Dataset:
        """Replaces runs of rows with `fn(columns)`, which may return any number of rows."""
        return self._then(MapBatches(fn, format))

    def apply(self, stage: CustomStage) -> Dataset:
        """Runs an `rf.Stage` of your own over runs of rows, and holds it to the traits that it declares."""
        return self._then(Apply(stage))

    def flat_map(self, fn: Callable[..., Any]) -> Dataset:
        """Replaces each row with the rows that `fn(row)` returns in a list, or yields. There may be none."""
        return self._then(FlatMap(fn))

    def select(self, *columns: str | Sequence[str]) -> Dataset:
        """Keeps these columns, in this order. Right after a source, it spares the decoding of the others."""
        return Dataset(selected(self.pipeline, columns))

    def rename(self, names: Mapping[str, str] | None = None, /, **more: str) -> Dataset:
        """Gives columns new names, all at once: `rename(old="new")`, or `rename({"old": "new"})`."""
        return Dataset(renamed(self.pipeline, names, more))

    def stack(
        self, columns: Sequence[str], into: str, *, dtype: DTypeLike | None = None, fill: float | None = None
    ) -> Dataset:
        """Replaces columns of numbers with the one tensor `into`, of `dtype` or else of one that holds them all.

        A missing value or NaN becomes `fill`. Without that it stays missing, which in a float is NaN.
        """
        return Dataset(then_checked(self.pipeline, Stack(listed(columns), into, dtype, fill)))

    def hash(self, columns: str | Sequence[str], buckets: int | Sequence[int]) -> Dataset:
        """Replaces text, bytes or integers with a bucket from 1 to `buckets - 1`, and what is missing or empty with 0.

        A value has the same bucket on every machine and in every release. `buckets` may have a number for each column.
        """
        return Dataset(then_checked(self.pipeline, Hash(listed(columns), buckets)))

    def load_files(self, column: str, *, root: Path | None = None, filesystem: FileSystem | None = None) -> Dataset:
        """Replaces each path in `column` with the file's bytes. Relative ones start at `root`, else where you are."""
        return self._then(LoadFiles(column, root, filesystem))

    def decode_image(
        self,
        column: str | None = None,
        *,
        mask: str | None = None,
        size: int | tuple[int, int] | None = None,
        crop: str | None = None,
        resize_shorter: int | None = None,
        flip: bool = False,
        views: int | None = None,
        interpolation: Interpolation = "bilinear",
        channels: int = 3,
        layout: Layout = "hwc",
        mean: PerChannel = None,
        std: PerChannel = None,
        dtype: Any = None,
        mask_dtype: Any = "uint8",
        device: Any = None,
        seed: int | None = None,
        on_error: OnError = "raise",
    ) -> Dataset:
        """Replaces encoded images with upright arrays of (height, width, channels), or channels first with "chw".

        `size` is (height, width); without it the column is ragged. ImageNet's training crop is `size=224,
        crop="random", flip=True`, and its evaluation crop is `size=224, crop="center", resize_shorter=256`.
        `views` gives that many random crops of each image, on a first axis. Values are uint8 by default. Floats run
        from 0 to 1, less `mean` and over `std`. With `device="cuda"` the trainer's GPU decodes the JPEGs.
        `mask` names a column of segmentation masks. Each becomes its classes, as (height, width), cut like its image.
        """
        cropping = Cropping.checked(size, crop, resize_shorter, flip)
        finish = Finish.checked(channels, dtype, layout, mean, std)
        options = cropping, views, interpolation, finish, device, seed, on_error
        return self._then(DecodeImage(column, mask, mask_dtype, *options))

    @property
    def classes(self) -> list[str]:
        """The class names of a dataset that starts with `read_images`, in the order of their labels."""
        found = {each.classes if isinstance(each, ImageFolderSource) else None for each in leaves(self.pipeline.source)}
        if len(found) > 1 or (classes := found.pop()) is None:
            raise AttributeError(f"only read_images has classes, and this source is {self.pipeline.source.kind}")
        return list(classes)

    def parse_example(
        self,
        column: str,
        features: Mapping[str, Feature] | None,
        sequence_features: Mapping[str, Feature] | None = None,
        *,
        on_error: OnError = "raise",
    ) -> Dataset:
        """Replaces a column of serialized Examples or SequenceExamples with one column a feature."""
        return self._then_checked(ParseExample(column, features, sequence_features, on_error))

    def decode_raw(self, column: str, dtype: DTypeLike, shape: int | Sequence[int] | None = None) -> Dataset:
        """Reads a column's bytes as numbers, in the dtype's byte order. Bytes of a wrong length are a DataError.

        The column is ragged without `shape`, even if all lengths are equal, and with a shape that starts with -1.
        """
        return self._then_checked(DecodeRaw(column, dtype, shape))

    def cast(self, /, **dtypes: DTypeLike) -> Dataset:
        """Converts columns to a number's dtype, "bool", "str" or "bytes", inside tensors and ragged columns too.

        A float is rounded to the nearest that its dtype has. Any other change of value is a DataError.
        """
        return self._then_checked(Cast(dtypes))

    def take(self, n: int) -> Dataset:
        """Keeps the first `n` rows, or after `batch`, steps. After `shuffle`, they are others in each epoch."""
        return self._then(Take(checks.whole("n", n, 0)))

    def skip(self, n: int) -> Dataset:
        """Leaves out the first `n` rows, or after `batch`, steps. It cannot follow `shuffle`."""
        return self._then(Skip(checks.whole("n", n, 0)))

    def split(self, shares: Sequence[float], *, seed: int = 0) -> tuple[Dataset, ...]:
        """Divides the records at random into one dataset for each share: `train, test = data.split([0.9, 0.1])`.

        Each record is in exactly one part, with all that stages make of it, whatever is shuffled before or after.
        """
        return tuple(map(Dataset, splitting.split(self.pipeline, shares, seed)))

    def tokenize(
        self,
        column: str,
        tokenizer: Any,
        *,
        output: str = "tokens",
        add_special_tokens: bool = True,
        split_special_tokens: bool = True,
        on_error: OnError = "raise",
    ) -> Dataset:
        """Replaces a column of text with `tokens`, its int32 ids. No text is truncated or padded.

        `tokenizer` is a Hugging Face name, folder, tokenizer.json or tokenizer, or a tiktoken encoding. Text that
        spells a special token stays text, unless `split_special_tokens` is false.
        """
        stage = Tokenize(column, tokenizer, output, add_special_tokens, split_special_tokens, on_error)
        return self._then_checked(stage)

    def tokenize_chat(
        self,
        column: str,
        tokenizer: Any,
        *,
        tools: GivenTools = None,
        chat_template: str | None = None,
        template_args: Mapping[str, Any] | None = None,
        date: datetime.date | str | None = None,
        split_special_tokens: bool = True,
        on_error: OnError = "raise",
    ) -> Dataset:
        """Replaces a column of messages with `tokens`, by the model's chat template, and `loss_mask`.

        The mask is true for the assistant's turns, with their tool calls and end-of-turn tokens. `tools` is a list for
        every chat, or a column's name; by default it is the column "tools", where there is one.
        """
        options = tools, chat_template, template_args, date, split_special_tokens, on_error
        return self._then_checked(TokenizeChat(column, tokenizer, *options))

    def pack(
        self,
        column: str | Sequence[str],
        length: int,
        *,
        mode: Literal["whole", "concat"] = "whole",
        eos: Token | None = None,
        pad: Token = 0,
        too_long: TooLong = "split",
    ) -> Dataset:
        """Fills rows of `length` with token sequences, and adds `segment_ids` (from 1; 0 is padding) and `positions`.

        A sequence stays whole unless it is longer than a row; "concat" joins and cuts them. `eos` ends each one. A list
        of columns is packed in parallel, and other columns are left out. `too_long` says whether to "split", "truncate"
        or "drop" a sequence that is longer than a row, or to "raise". `stats()` counts what is lost.
        """
        check_not_labelled(self.pipeline, "pack")
        return self._then_checked(Pack(column, length, mode, eos, pad, too_long))

    def causal_lm(
        self,
        column: str | None = None,
        *,
        cu_seqlens: bool | None = None,
        shift_labels: bool = False,
        eos: int | None = None,
        keep: str | Sequence[str] = (),
    ) -> Dataset:
        """Gives `input_ids`, `labels` and `position_ids`, so that a Hugging Face model takes `model(**batch)`.

        A label is -100 at a segment's first token, in padding and where `loss_mask` is 0. So that attention stays
        within segments, batches also hold `use_cache=False` and, for torch, the arguments of flash attention.
        `cu_seqlens=True` gives those in any format, and False in none. `eos` ends a segment at each such token. Other
        columns are left out, except those in `keep`.
        """
        stage = CausalLM(column, cu_seqlens, shift_labels, eos, keep)
        check_not_labelled(self.pipeline, "causal_lm")
        return Dataset(with_loss_masks(self.pipeline))._then_checked(stage)

    def cache(
        self,
        *,
        name: str | None = None,
        version: str | int | None = None,
        max_bytes: int = CACHE_BYTES,
        folder: Path | None = None,
    ) -> Dataset:
        """Keeps the rows so far on each reader's disk, up to `max_bytes` a reader, for as long as the feed runs.

        With a `name` they stay for later runs that have the same files, stages, code and packages, and `max_bytes` is
        for all that has this name. A `version` stands in for your code and the packages: change it when they do.
        """
        if self.pipeline.live:
            raise ValueError("a generator or a queue cannot be cached. Use from_items, or write it with write_tfrecord")
        if isinstance(self.pipeline.source, Mixture):
            raise ValueError("cache cannot follow mix. Cache each source, before its shuffle")
        return self._then(Cache(checks.whole("max_bytes", max_bytes, 0), cache_folder(folder), name, version))

    def shuffle(self, *, seed: int = 0, buffer_bytes: int | None = None) -> Dataset:
        """Gives each epoch a new order, mixing about `buffer_bytes` of decoded rows at a time.

        The default is 128 MiB. The sources of a mixture share twice that.
        """
        if isinstance(self.pipeline.source, Mixture):
            raise ValueError("shuffle cannot follow mix: it would undo the shares. Shuffle each source before the mix")
        size = None if buffer_bytes is None else checks.whole("buffer_bytes", buffer_bytes, 1)
        return self._then(Shuffle(checks.whole("seed", seed), size))

    def batch(self, size: int, *, remainder: Remainder | None = None) -> Dataset:
        """Gives each trainer `size` rows a step.

        An epoch's last rows are spread evenly over the ranks ("keep", the default), dropped ("drop"), or filled up,
        with a boolean column `_valid` in every batch ("pad").
        """
        return self._then(Batch(checks.whole("size", size, 1), remainder))

    def padded_batch(
        self,
        size: int,
        padded_shapes: Shapes | None = None,
        padding_values: Any = None,
        *,
        remainder: Remainder | None = None,
    ) -> Dataset:
        """Like `batch`, but pads each ragged column into a tensor, and adds `<name>_length` for its first dimension.

        `padded_shapes` gives columns a size for each dimension; None is the batch's longest. A longer row is an error.
        `padding_values` is one value or a dict by column; the default is 0 or "".
        """
        padding = Padding(padded_shapes, padding_values)
        batch = Batch(checks.whole("size", size, 1), remainder, padding)
        return (self._then(CheckLengths(padding)) if padding.fixed else self)._then(batch)

    def bucket_by_length(
        self,
        column: str,
        size: int,
        padded_shapes: Shapes | None = None,
        padding_values: Any = None,
        *,
        remainder: Remainder | None = None,
    ) -> Dataset:
        """Like `padded_batch`, but all the rows of a step have about the same length in `column`.

        The order depends on `size` times the number of trainers, so a resume must keep that product.
        """
        return self._then_checked(Bucket(column)).padded_batch(size, padded_shapes, padding_values, remainder=remainder)

    @property
    def schema(self) -> pa.Schema:
        """The columns of the rows, before any batching. Stages are run on a sample to find them."""
        rows = self._again("schema")
        with contextlib.closing(Reader(compile_pipeline(rows.pipeline).work)) as reader:
            schema = survey(reader).schema
        if schema is not None:
            return schema
        with contextlib.closing(rows._tables(1)) as tables:  # no row of the sample came through
            return next((table.schema for table in tables), pa.schema([]))

    def count(self) -> int:
        """The rows in the first epoch, before any batching. Unless the source knows, they are read."""
        rows = self._again("count")
        known = rows.pipeline.known_rows()
        return sum(table.num_rows for table in rows._tables()) if known is None else known

    def head(self, n: int = 5) -> list[dict[str, Any]]:
        """The first `n` rows of the first epoch, before any batching. A notebook shows them as a table."""
        return looking.head(self._again("head"), checks.whole("n", n, 0))

    def reduce(self, initial: Any, fn: Callable[[Any, Any], Any]) -> Any:
        """Folds the first epoch's rows, or its batches, into `initial`, by `state = fn(state, row)` in this process."""
        return looking.reduced(self, initial, fn)

    def __iter__(self) -> Iterator[Any]:
        """One epoch in local mode, the next on each pass. Without `batch`, it yields rows."""
        refuse_if_prepared()
        if any(stage.batches for stage in self.pipeline.stages):
            launchers.refuse_on_several_ranks()
        return self._next_epoch()

    def _next_epoch(self) -> Iterator[Any]:
        epoch = next(self._passes)
        start = replace(self._reached, epoch=epoch, step=0, position=None)
        with Feed(self, epochs=epoch + 1, resume=start.to_dict(identify(self.pipeline)) if epoch else None) as feed:
            loader = feed.loader()
            try:
                yield from loader
            finally:
                self._reached = next_start(loader) if self.pipeline.scheduled else start

    def __reduce__(self) -> tuple[Any, ...]:
        return Dataset, (self.pipeline,)

    def __repr__(self) -> str:
        return showing.as_text(self.pipeline)

    def _repr_html_(self) -> str:
        return showing.as_html(self.pipeline)

    def _tables(self, most_rows: int = TABLE_ROWS) -> Generator[Rows, None, None]:
        """The first epoch's rows, in runs of any size."""
        if any(stage.batches for stage in self.pipeline.planned[:-1]):
            raise ValueError("this needs rows, and the dataset has functions after batch. Move them before it")
        with Feed(self._rows().batch(most_rows), epochs=1) as feed:
            for table in feed.loader(format="arrow"):
                yield from table.to_batches()

    def _then_checked(self, stage: ColumnStage) -> Dataset:
        """Refuses a wrong column at once, where the columns are known without running anything."""
        source, stages = self.pipeline.source, self.pipeline.planned
        if not self.pipeline.live and source.schema and all(each.shuffles or each.caches for each in stages):
            stage.check(source.schema)
        return self._then(stage)

    def _rows(self) -> Dataset:
        """This dataset up to its batching, as one trainer would take it."""
        stages: list[Stage] = []
        for stage in self.pipeline.planned:
            if isinstance(stage, Batch):
                stages = [type(each)(each.rows(stage.size)) if isinstance(each, Slice) else each for each in stages]
                break
            if not stage.sorts_steps:
                stages.append(stage)
        return Dataset(replace(self.pipeline, stages=tuple(stages)))

    def _again(self, asked: str) -> Dataset:
        if any(isinstance(part.source, QueueSource) for part in self.pipeline.parts()):
            raise ValueError(f"{asked} would have to take rows from the queue, which cannot be replayed")
        return self._rows()

    def _then(self, stage: Stage) -> Dataset:
        return Dataset(self.pipeline.then(stage))
