"""Feeds training jobs from files in place, in one reproducible order."""

from raydata_feed.connecting import connect, load
from raydata_feed.dataset import Dataset
from raydata_feed.errors import DataError, EpochLimitReached, FeedError, FeedTimeout, TrainerLost
from raydata_feed.feed import Feed
from raydata_feed.formats.features import FixedLen, VarLen
from raydata_feed.formats.tfrecord_writer import TFRecordWriter
from raydata_feed.loading.loader import Loader
from raydata_feed.sources import from_arrays, range, read_tfrecord
from raydata_feed.writing import write_tfrecord

__all__ = [
    "DataError",
    "Dataset",
    "EpochLimitReached",
    "Feed",
    "FeedError",
    "FeedTimeout",
    "FixedLen",
    "Loader",
    "TFRecordWriter",
    "TrainerLost",
    "VarLen",
    "connect",
    "from_arrays",
    "load",
    "range",
    "read_tfrecord",
    "write_tfrecord",
]
