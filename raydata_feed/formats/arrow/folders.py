"""Which files of a folder are Arrow data, and in what order, also where `datasets.save_to_disk` wrote it."""

from __future__ import annotations

import json
from typing import Any

from raydata_feed.errors import DataError, Option
from raydata_feed.formats.arrow.messages import FILE_MAGIC, MARKER
from raydata_feed.formats.side_files import only_own, suffix_of
from raydata_feed.storage.base import Storage
from raydata_feed.storage.listing import Paths, entries, list_files
from raydata_feed.storage.selection import Selection

_SUFFIXES = ("arrow", "arrows", "feather", "ipc")
_STATE, _SPLITS = "state.json", "dataset_dict.json"


def arrow_files(paths: Paths, split: str | None) -> Storage:
    listed = list_files(paths := entries(paths))
    storage = Selection(listed, _in_saved_order(listed, _of_split(listed, split)))
    heads = zip(storage.paths, storage.first_bytes(len(FILE_MAGIC)), strict=True)
    own = [suffix_of(path) in _SUFFIXES or head.startswith((FILE_MAGIC, MARKER)) for path, head in heads]
    return only_own(storage, paths, own)


def _of_split(storage: Storage, split: str | None) -> list[int]:
    """A DatasetDict has a folder for each split. Reading them as one would train on the test set."""
    shards, dictionaries = list(range(len(storage.paths))), _named(storage, _SPLITS, "splits")
    if split is not None and not dictionaries:
        raise ValueError(
            f"split is {split!r}, but the paths hold no {_SPLITS}; give a DatasetDict's folder, or no split"
        )
    for folder, splits in dictionaries.items():
        if not splits or (split not in splits and (split is not None or len(splits) > 1)):
            fix = Option("split", "train" if "train" in splits or not splits else splits[0])
            raise ValueError(f"{folder!r} has the splits {splits}; choose one, as with " + fix)
        chosen = f"{folder}{split or splits[0]}/"
        if not any(path.startswith(chosen) for path in storage.paths):
            raise DataError("the folder of this split is missing; copy the dataset again", chosen)
        shards = [
            shard
            for shard in shards
            if (path := storage.paths[shard]).startswith(chosen) or not path.startswith(folder)
        ]
    return shards


def _in_saved_order(storage: Storage, shards: list[int]) -> list[int]:
    """A saved dataset is the files that its state lists. Others there are caches, or left from an earlier save."""
    states = _named(Selection(storage, shards), _STATE, "_data_files")
    by_path, ordered = {storage.paths[shard]: shard for shard in shards}, []
    for path, shard in by_path.items():
        folder, _, name = path.rpartition("/")
        if (files := states.get(f"{folder}/")) is None:
            ordered.append(shard)
        elif name == _STATE:
            for file in (f"{folder}/{entry.get('filename')}" for entry in files):
                if file not in by_path:
                    raise DataError(f"the file is missing, though {_STATE} lists it; copy the dataset again", file)
                ordered.append(by_path[file])
            if not files:
                ordered.append(shard)  # so that it is refused by name
    return ordered


def _named(storage: Storage, name: str, key: str) -> dict[str, list[Any]]:
    """By folder, the list that each JSON file of this name has under `key`."""
    found = {}
    for shard, path in enumerate(storage.paths):
        if path.endswith(f"/{name}"):
            try:
                content = json.loads(storage.read(shard, 0, int(storage.sizes[shard])).tobytes())
            except ValueError as error:
                raise DataError(f"it is not JSON ({error}); copy the dataset again", path) from None
            if isinstance(content, dict) and isinstance(content.get(key), list):
                found[path.removesuffix(name)] = content[key]
    return found
