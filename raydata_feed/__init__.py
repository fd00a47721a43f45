"""Feeds training jobs from files in place, in one reproducible order."""

from raydata_feed.api.arrays import read_arrow, read_numpy, read_tokens
from raydata_feed.api.caches import clear_cache
from raydata_feed.api.combining import concat, zip
from raydata_feed.api.connecting import connect, load
from raydata_feed.api.dataset import Dataset
from raydata_feed.api.extending import from_files, from_source
from raydata_feed.api.feed import Feed
from raydata_feed.api.mixing import mix
from raydata_feed.api.origins import origins
from raydata_feed.api.queues import FIFOQueue, RandomShuffleQueue
from raydata_feed.api.sources import (
    from_arrays,
    from_generator,
    from_items,
    from_queue,
    range,
    read_csv,
    read_fixed_length,
    read_images,
    read_jsonl,
    read_parquet,
    read_text,
    read_tfrecord,
    read_webdataset,
)
from raydata_feed.api.writing import write_parquet, write_tfrecord
from raydata_feed.columns.ragged import Ragged
from raydata_feed.errors import DataError, EpochLimitReached, FeedError, FeedTimeout, QueueClosed, TrainerLost
from raydata_feed.formats.custom.ranges import Source
from raydata_feed.formats.tfrecord.features import FixedLen, VarLen
from raydata_feed.formats.tfrecord.writer import TFRecordWriter
from raydata_feed.loader.loader import Loader
from raydata_feed.stages.custom import Stage

__all__ = [
    "DataError",
    "Dataset",
    "EpochLimitReached",
    "FIFOQueue",
    "Feed",
    "FeedError",
    "FeedTimeout",
    "FixedLen",
    "Loader",
    "QueueClosed",
    "Ragged",
    "RandomShuffleQueue",
    "Source",
    "Stage",
    "TFRecordWriter",
    "TrainerLost",
    "VarLen",
    "clear_cache",
    "concat",
    "connect",
    "from_arrays",
    "from_files",
    "from_generator",
    "from_items",
    "from_queue",
    "from_source",
    "load",
    "mix",
    "origins",
    "range",
    "read_arrow",
    "read_csv",
    "read_fixed_length",
    "read_images",
    "read_jsonl",
    "read_numpy",
    "read_parquet",
    "read_text",
    "read_tfrecord",
    "read_tokens",
    "read_webdataset",
    "write_parquet",
    "write_tfrecord",
    "zip",
]
