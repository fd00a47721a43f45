"""Datasets and rows, shown to a person as text or in a notebook. Showing a dataset reads nothing and runs nothing."""

from __future__ import annotations

import html
import reprlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from raydata_feed.columns.buffers import is_json, number_dtype
from raydata_feed.columns.padding import dimensions
from raydata_feed.formats.file_source import FileSource
from raydata_feed.plan.known_columns import known_columns
from raydata_feed.plan.pipeline import Pipeline
from raydata_feed.stages.members import MemberStages
from raydata_feed.stages.order import Batch, Shuffle
from raydata_feed.stages.split import Split
from raydata_feed.stages.stage import Stage

MOST_COLUMNS, MOST_SOURCES, MOST_ROWS = 50, 10, 100  # that are shown
_LONGEST = 100  # characters of a name, a value, or a stage's arguments
_SHORT = reprlib.Repr()
_SHORT.maxlist = _SHORT.maxdict = 3
_SHORT.maxstring = _SHORT.maxother = _LONGEST


class Head(list[dict[str, Any]]):
    """A list of rows, which a notebook shows as a table."""

    def _repr_html_(self) -> str:
        names = list(self[0]) if self else []
        shown = names[:MOST_COLUMNS]
        cells = [[_value(row.get(name)) for name in shown] for row in self[:MOST_ROWS]]
        return _table(f"{_counted(len(self), 'row')} of {_counted(len(names), 'column')}", map(_plain, shown), cells)


def as_text(pipeline: Pipeline) -> str:
    note, columns = _columns(pipeline)
    width = max((len(name) for name, _ in columns), default=0)
    lines = [f"  {name:{width}}  {type}".rstrip() for name, type in columns]
    return "\n".join([*_outline(pipeline, "Dataset: "), note, *lines])


def as_html(pipeline: Pipeline) -> str:
    note, columns = _columns(pipeline)
    return _table("\n".join([*_outline(pipeline, "Dataset: "), note]), ["column", "type"] if columns else [], columns)


def _outline(pipeline: Pipeline, start: str) -> list[str]:
    """The source and its stages, and below them the pipelines that the source is made of."""
    inner = getattr(pipeline.source, "pipelines", ())
    names = (getattr(pipeline.source, "names", None) if inner else None) or [None] * len(inner)
    stages = (stage for stage in pipeline.stages if not isinstance(stage, MemberStages))
    lines = [start + " -> ".join([_source(pipeline), *map(_stage, stages)])]
    for part, name in zip(inner[:MOST_SOURCES], names, strict=False):
        lines += [f"  {line}" for line in _outline(part, "- " if name is None else f"- {_plain(name)}: ")]
    if len(inner) > MOST_SOURCES:
        lines.append(f"  and {len(inner) - MOST_SOURCES:,} more")
    return lines


def _source(pipeline: Pipeline) -> str:
    """Paths are left out, since a URI may hold a credential."""
    source = pipeline.source
    if isinstance(source, FileSource):
        return f"{source.kind}({_counted(len(source.names), 'file')}, {_size(int(source.storage.sizes.sum()))})"
    if list(source.shards.names[:2]) == [source.kind]:  # data in memory is one shard, which is measured in rows
        return f"{source.kind}({_counted(int(source.shards.sizes.sum()), 'row')})"
    return source.kind


def _stage(stage: Stage) -> str:
    if isinstance(stage, Batch):
        remainder = f", remainder={stage.remainder!r}" if stage.remainder else ""
        return f"{'padded_batch' if stage.padding else 'batch'}({stage.size}{remainder})"
    if isinstance(stage, Shuffle):
        return f"shuffle(seed={stage.seed})"
    if isinstance(stage, Split):
        return f"split([{_plain(', '.join(f'{each:g}' for each in stage.shares))}], seed={stage.seed})[{stage.part}]"
    try:
        if stage.user_code:
            return _plain(getattr(stage, "label", stage.kind))
        given = [f"{name}={_SHORT.repr(value)}" for name, value in stage.shown_arguments().items() if value is not None]
    except Exception:  # a user's object may raise when it is asked for its name
        return stage.kind
    return f"{stage.kind}({_plain(', '.join(given))})" if given else stage.kind


def _columns(pipeline: Pipeline) -> tuple[str, list[tuple[str, str]]]:
    """A heading, and the names and types below it."""
    schema, unknown = known_columns(pipeline)
    if schema is None:
        return "Columns: not known until rows are read", []
    fields = (schema.field(index) for index in range(min(len(schema), MOST_COLUMNS)))
    columns = [(_plain(field.name), _plain(_type(field.type))) for field in fields]
    if len(schema) > MOST_COLUMNS:
        columns.append((f"and {len(schema) - MOST_COLUMNS:,} more", ""))
    if unknown is not None:
        return f"Columns before {unknown.kind} (.schema has the final ones):", columns
    return "Columns before batch:" if any(stage.batches for stage in pipeline.planned[:-1]) else "Columns:", columns


def _type(type: pa.DataType) -> str:
    """Such as "float32[28, 28]", with "?" for a size that varies."""
    sizes, item = dimensions(type)
    plain = {pa.large_string().id: "str", pa.large_binary().id: "bytes"}
    name = "json" if is_json(item) else plain.get(item.id) or str(number_dtype(item) or item)
    return f"{name}[{', '.join('?' if size is None else str(size) for size in sizes)}]" if sizes else name


def _value(value: object) -> str:
    if isinstance(value, np.ndarray):
        return _plain(str(value.tolist())) if value.size <= 8 else f"{value.dtype}{list(value.shape)}"
    if isinstance(value, bytes):
        return _plain(repr(value[:_LONGEST]))
    return _plain(str(value) if isinstance(value, str | np.generic) else _SHORT.repr(value))


def _plain(text: str) -> str:
    """One short line, with an escape for each character that a terminal would obey."""
    cut = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text[:_LONGEST])
    return cut + "..." * (len(text) > _LONGEST)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _size(count: int) -> str:
    power = min((len(str(count)) - 1) // 3, 4)
    return f"{count / 1000**power:.1f} {' kMGT'[power]}B" if power else _counted(count, "byte")


def _table(heading: str, names: Iterable[str], rows: Iterable[Sequence[str]]) -> str:
    def line(tag: str, cells: Iterable[str]) -> str:
        return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"

    # The classes keep notebooks from typesetting text between dollar signs as mathematics.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><pre>{html.escape(heading)}</pre><table>'
        f"<thead>{line('th', names)}</thead><tbody>{''.join(line('td', row) for row in rows)}</tbody></table></div>"
    )
