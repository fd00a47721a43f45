"""What a Delta table's log says of its latest version, as the deltalake library reads it.

The library gets a temporary copy of the log. So it needs no credentials, and works with every store that we read.
"""

from __future__ import annotations

import json
import re
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import pyarrow as pa

from raydata_feed.columns.casts import normal_type
from raydata_feed.errors import DataError
from raydata_feed.storage.base import Storage
from raydata_feed.storage.extras import needs_extra
from raydata_feed.storage.listing import find_folder, storage_of
from raydata_feed.storage.remote.requests import side_by_side
from raydata_feed.storage.remote.store import Store
from raydata_feed.storage.tuning import Tuning

LOG = "_delta_log"
_VERSION = re.compile(r"\d{20}(?=\.)")
_ABSOLUTE = re.compile(r"/|[A-Za-z][\w+.-]*:/")
# The features that leave a file's rows as they are stored. The last two do so only while unused, which is checked.
_PLAIN_FEATURES = {
    "timestampNtz",
    "typeWidening",
    "v2Checkpoint",
    "vacuumProtocolCheck",
    "columnMapping",
    "deletionVectors",
}
_EXPORT = "export it as plain Parquet with its own library"


class DeltaTable(NamedTuple):
    types: dict[str, pa.DataType]
    files: dict[str, dict[str, object]]  # the path of each live file, with its partition values


def read_delta_log(root: str, store: Store | None, tuning: Tuning) -> DeltaTable:
    """Raises DataError for a table whose live files alone do not give its rows."""
    try:
        import deltalake
    except ImportError:
        cause = "this is a Delta table, whose log tells its live files from replaced ones; "
        raise DataError(cause + needs_extra("reading it", "delta"), root) from None
    log = find_folder(f"{root}/{LOG}", store)
    if not log.files:
        raise DataError(f"this Delta table's {LOG} is empty, so its live files are not known; copy it again", root)
    with tempfile.TemporaryDirectory() as copy:
        _copy_log(storage_of([log], tuning), len(root) + len(LOG) + 2, Path(copy, LOG))
        try:
            table = deltalake.DeltaTable(copy)
            _check_features(table, root)
            schema, actions = pa.schema(table.schema().to_arrow()), pa.table(table.get_add_actions(flatten=False))
        except DataError:
            raise
        except Exception as error:  # the library's errors have no common base
            cause = str(error).replace(copy, root).strip()
            raise DataError(
                f"this Delta table's log cannot be read ({cause}); copy it again, or {_EXPORT}", root
            ) from None
    paths = [unquote(path) for path in actions["path"].to_pylist()]
    if any(map(_ABSOLUTE.match, paths)):
        raise DataError(f"this Delta table has files in other folders, as a shallow clone does; {_EXPORT}", root)
    paths = list(map(store.client.as_listed, paths)) if store else paths
    values = actions["partition"].to_pylist() if "partition" in actions.column_names else [None] * len(paths)
    files = {f"{root}/{path}": own or {} for path, own in zip(paths, values, strict=True)}
    return DeltaTable({field.name: normal_type(field.type) for field in schema}, files)


def _check_features(table: Any, root: str) -> None:
    features = set(table.protocol().reader_features or ())
    if unknown := sorted(features - _PLAIN_FEATURES):
        raise DataError(f"this Delta table has the feature {unknown[0]}, which cannot be read; {_EXPORT}", root)
    if table.metadata().configuration.get("delta.columnMapping.mode", "none") != "none":
        raise DataError(f"this Delta table has column mapping, so its files hold other names; {_EXPORT}", root)
    if "deletionVectors" in features and _has_deletion_vectors(table):
        raise DataError(
            "this Delta table has deletion vectors, so its files hold deleted rows; "
            f"apply them with REORG TABLE ... APPLY (PURGE), or {_EXPORT}",
            root,
        )


def _has_deletion_vectors(table: Any) -> bool:
    with suppress(Exception):  # a vector in a file of its own is not in the copy, so the library fails to load it
        return any(batch.num_rows for batch in table.deletion_vectors())
    return True


def _copy_log(log: Storage, folder_length: int, target: Path) -> None:
    """Leaves out the versions before the last checkpoint, which holds all that they say."""
    names, first = [path[folder_length:] for path in log.paths], 0
    if "_last_checkpoint" in names:
        with suppress(ValueError, KeyError, TypeError):  # it is only a hint
            first = int(json.loads(log.read(names.index("_last_checkpoint"), 0, 1 << 20).tobytes())["version"])

    def copy(shard: int) -> None:
        version, path, step = _VERSION.match(names[shard]), target / names[shard], log.tuning.stream_step
        if not version or int(version[0]) >= first:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                for start in range(0, int(log.sizes[shard]), step):
                    file.write(log.read(shard, start, start + step).data)

    list(side_by_side(copy, range(len(names))))
