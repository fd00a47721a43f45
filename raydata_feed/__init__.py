"""Feeds training jobs from files in place, in one reproducible order."""

from raydata_feed.connecting import connect, load
from raydata_feed.dataset import Dataset
from raydata_feed.errors import DataError, EpochLimitReached, FeedError, FeedTimeout, QueueClosed, TrainerLost
from raydata_feed.feed import Feed
from raydata_feed.formats.features import FixedLen, VarLen
from raydata_feed.formats.tfrecord_writer import TFRecordWriter
from raydata_feed.loading.loader import Loader
from raydata_feed.mixing import mix
from raydata_feed.queues import FIFOQueue, RandomShuffleQueue
from raydata_feed.sources import (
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
from raydata_feed.writing import write_parquet, write_tfrecord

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
    "RandomShuffleQueue",
    "TFRecordWriter",
    "TrainerLost",
    "VarLen",
    "connect",
    "from_arrays",
    "from_generator",
    "from_items",
    "from_queue",
    "load",
    "mix",
    "range",
    "read_csv",
    "read_fixed_length",
    "read_images",
    "read_jsonl",
    "read_parquet",
    "read_text",
    "read_tfrecord",
    "read_webdataset",
    "write_parquet",
    "write_tfrecord",
]
