"""Folders of Parquet files that are tables with a log: Delta Lake, Hudi and Iceberg.

Such a folder keeps the files that later writes replaced, so reading all of it would give old rows too. A table is
looked for in every folder above a file, since `paths` may name a part of one.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from functools import partial

import pyarrow as pa

from raydata_feed.errors import DataError
from raydata_feed.formats.parquet.delta import LOG, read_delta_log
from raydata_feed.storage.base import shared_folder
from raydata_feed.storage.listing import Found, NoFilesError, find_folder, is_folder
from raydata_feed.storage.remote.requests import REFUSED, side_by_side
from raydata_feed.storage.remote.store import Store
from raydata_feed.storage.tuning import Tuning

_ICEBERG_METADATA = re.compile(r"(.*)/metadata/[^/]*\.metadata\.json(\.gz)?", re.DOTALL)
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_ASKED_FOLDERS = 64  # in a store; among more, only those that are likely to be tables are asked about


class Tables:
    """Chooses the live files, and keeps what the logs say of them."""

    def __init__(self, tuning: Tuning):
        self._tuning = tuning
        self.types: dict[str, pa.DataType] = {}  # of the tables' columns
        self.partitions: dict[str, dict[str, object]] = {}  # by a live file's path, its partition values
        self._is_root: dict[str, bool] = {}  # for each folder that was looked at, whether it is a Delta table

    def live_files(self, found: list[Found]) -> list[Found]:
        """A file whose name an entry spells out stays, since a table's own library may have chosen it."""
        return [
            each if len(each.files) == 1 and each.names_outright(next(iter(each.files))) else self._live(each)
            for each in found
        ]

    def _live(self, found: Found) -> Found:
        roots = self._roots(found)
        if not roots:
            return found
        inside, named = tuple(root + "/" for root in roots), tuple(found.folders)
        for path in self.partitions:
            if path.startswith(named) and path not in found.files:
                raise DataError("the Delta table's log lists this file, but it is not there; copy it again", path)
        files = found.files.items()
        live = {path: file for path, file in files if path in self.partitions or not path.startswith(inside)}
        if not live:
            raise NoFilesError(f"no file that {found.entry!r} matches is a live file of the Delta table {roots[0]!r}")
        return found._replace(files=live)

    def _roots(self, found: Found) -> list[str]:
        """The Delta tables in which these files lie, whose logs it reads."""
        for path in found.files:
            if match := _ICEBERG_METADATA.fullmatch(path):
                raise _refusal("an Iceberg", match[1])
        store = next(iter(found.files.values())).store
        folders = _folders_above(found.files, store)
        new, ask = sorted(folders - self._is_root.keys()), partial(_is_delta, store=store, folders=folders)
        for folder, is_delta in zip(new, side_by_side(ask, new) if store else map(ask, new), strict=True):
            self._is_root[folder] = is_delta
            if is_delta:
                table = read_delta_log(folder, store, self._tuning)
                self.types |= table.types
                self.partitions |= table.files
        return sorted(folder for folder in folders if self._is_root[folder])


def _is_delta(folder: str, store: Store | None, folders: Collection[str]) -> bool:
    """Raises for a table of another kind, unless it has a Delta log too."""
    if _has_folder(f"{folder}/{LOG}", store):
        return True
    if _has_folder(f"{folder}/.hoodie", store):
        raise _refusal("a Hudi", folder)
    maybe_iceberg = f"{folder}/data" in folders and _has_folder(f"{folder}/metadata", store)
    if maybe_iceberg and any(map(_ICEBERG_METADATA.fullmatch, find_folder(f"{folder}/metadata", store).files)):
        raise _refusal("an Iceberg", folder)
    return False


def _has_folder(path: str, store: Store | None) -> bool:
    try:
        return is_folder(path, store)
    except DataError as error:
        if error.cause.startswith(REFUSED):  # credentials may reach no further up than the data
            return False
        raise


def _folders_above(paths: Collection[str], store: Store | None) -> set[str]:
    def above(paths: Collection[str]) -> Iterator[str]:
        for folder in {path.rpartition("/")[0] for path in paths}:
            while folder and not folder.endswith("/"):  # which "s3:/" does
                yield folder
                folder = folder.rpartition("/")[0]

    folders = set(above(paths))
    if store is None or len(folders) <= _ASKED_FOLDERS:
        return folders
    # The writers of tables put a UUID in each file's name.
    likely = {folder for folder in above(list(filter(_UUID.search, paths))) if "=" not in folder.rpartition("/")[2]}
    return likely | set(above([shared_folder(list(paths))]))


def _refusal(kind: str, folder: str) -> DataError:
    return DataError(
        f"this is {kind} table, whose folder also holds replaced and deleted rows; "
        "export it as plain Parquet with its own library, or name each of its live files in paths",
        folder,
    )
