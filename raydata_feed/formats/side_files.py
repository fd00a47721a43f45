"""Which of the files in a folder or a glob are data, and which only lie beside it.

1. A file that an entry of `paths` names outright is data.
2. A README, a licence, a checksum or the info file of a known writer is a side file.
3. So is a file with a name such as `metadata.json`, if the data files have another suffix or are numbered.
4. So is a file whose suffix is that of another kind of file, if some other file is left and its first bytes are not of
   the reader's format. But one that may be a shard in another format stays, for the reader to refuse by name.

Whatever rules 3 and 4 leave out is logged, as is a side file with the suffix of the data files.

Token, numpy and Arrow files often lie among files of any other kind. Their readers say which are theirs, to `only_own`.
"""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from raydata_feed.errors import DataError
from raydata_feed.formats.signatures import HEAD_BYTES, signature_of
from raydata_feed.storage.base import Storage
from raydata_feed.storage.listing import Found, NoFilesError, Paths, entries, storage_of
from raydata_feed.storage.remote.address import Address
from raydata_feed.storage.selection import Selection
from raydata_feed.storage.tuning import DEFAULT

# What comes with a dataset as a whole. pyarrow matches it against tar members too, so RE2 must know its syntax.
ABOUT_NAME = (
    r"read_?me([-_.][a-z][a-z_-]*)?\.(md|txt|rst|html?|pdf)|read_?me"
    r"|licen[cs]e([-_.](mit|apache|bsd|[al]?gpl|cc|odbl|data|code)([-_.\d][\w.-]*)?)?(\.(md|txt|rst|html?|pdf))?"
    r"|(?-i:LICENSES|COPYING|COPYRIGHT|NOTICE|CITATION|CHANGELOG|CHANGES|AUTHORS|CONTRIBUTING|CODE_OF_CONDUCT|TERMS)"
    r"(\.(md|txt|rst|html?|pdf|cff|bib))?|(datasheet|data(set)?_?card|terms_of_use)\.(md|txt|pdf)"
    r"|(md5|sha\d*|b2|check)_?sums?(\.(md5|sha\d*|txt|json|tsv|csv))?"
    r"|(dataset_infos?|dataset_dict|dataset-metadata|datapackage|croissant)\.json"
)
_SIDE_NAME = re.compile(
    ABOUT_NAME + r"|.*\.((md5|sha\d*)(sums?)?(\.txt)?|crc|dvc|metadata\.json|labels\.txt)", re.IGNORECASE | re.DOTALL
)
_INFO_NAME = re.compile(
    r"(.*[-_.])?(info|meta|metadata|index|manifest|stats|statistics|schema|config)\.(json|txt)"
    r"|_?(info|meta|metadata|index|manifest|stats|schema|state|features|sizes|files|filelist|notes|description"
    r"|todo|vocab|tokenizer)(\.(jsonl?|txt|csv|tsv|md|ya?ml))?",
    re.IGNORECASE | re.DOTALL,
)
_SCRIPT_NAMES = ("Makefile", "Dockerfile", "requirements.txt")
_COMPRESSED = re.compile(r"\.(?:gz|gzip|zlib|zz|z|zstd?|bz2|xz)$")
_SUFFIX = re.compile(r"\.([a-z][a-z0-9]*|7z)(?:[-_.]\d+(?:-of-\d+)?)?$")
_DIGITS = re.compile(r"\d+")
_CHECKED_FILES = 256  # of those that their suffix rules out, whose first bytes are read


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_IMAGES = _words("png jpg jpeg gif webp bmp tif tiff svg ico")
_INDEXES = _words("idx index tfindex tfidx")
_PROSE = _words("md rst html htm xml log tex names bib cff")
_SCRIPTS = _words("py sh ipynb yaml yml toml ini cfg lock pbtxt proto sql vocab")
_NOT_TEXT = _IMAGES | _INDEXES | _words("pdf doc docx pkl pickle model sig asc")
_TEXT_DATA = _words("txt json jsonl ndjson csv tsv")
_BINARY_DATA = _words("parquet tar tgz zip 7z rar npy npz arrow feather tfrecord tfrecords h5 hdf5 xlsx xls")
_KNOWN = _PROSE | _SCRIPTS | _NOT_TEXT | _TEXT_DATA | _BINARY_DATA

ANY_FORMAT = "any"  # stands for a kind of source, while the format is still to be told
# By kind of source, the suffixes that are those of other kinds of file. A kind that is not here may read any.
_OTHER_SUFFIXES = {
    "read_tfrecord": _KNOWN - _words("tfrecord tfrecords"),
    "read_parquet": _KNOWN - _words("parquet"),
    "read_webdataset": _KNOWN - _words("tar tgz"),
    "read_csv": _KNOWN - _words("csv tsv txt log"),
    "read_jsonl": _KNOWN - _words("json jsonl ndjson"),
    "read_text": _NOT_TEXT | _BINARY_DATA,
    "read_fixed_length": _KNOWN,
    ANY_FORMAT: _KNOWN - _TEXT_DATA - _BINARY_DATA - _IMAGES,
}


class _Name(NamedTuple):
    base: str
    stem: str  # the path without its suffix
    suffix: str

    @staticmethod
    def of(path: str) -> _Name:
        folder, _, base = path.rpartition("/")
        plain = _COMPRESSED.sub("", base.lower())
        suffix = _SUFFIX.search(plain)
        return _Name(base, f"{folder}/{plain[: suffix.start()] if suffix else plain}", suffix[1] if suffix else "")


def suffix_of(path: str) -> str:
    """In lower case, and without a shard's number or a compression: `tfrecord` for `a.tfrecord-00001-of-00002.gz`."""
    return _Name.of(path).suffix


def without_side_files(found: Sequence[Found], kind: str, *, quiet: bool = False) -> list[Found]:
    """The data files of each entry, for this kind of source."""
    chosen, doubtful = [], set()
    for each in found:
        side, reported = _side_files(each, kind)
        doubtful |= reported
        chosen.append(each._replace(files={path: file for path, file in each.files.items() if path not in side}))
    if not quiet:
        report_left_out(sorted(doubtful.difference(*(each.files for each in chosen))), "side files")
    return chosen


def only_own(storage: Storage, paths: Paths, own: Sequence[bool]) -> Storage:
    """A reader's own files, and those that `paths` name outright. If it owns none, all stay, for it to refuse.

    Raises for another file that is numbered as its own are, since that is a shard in some other form.
    """
    if not any(own):
        return storage
    named = {str(entry) if isinstance(entry, Address) else os.path.abspath(entry) for entry in entries(paths)}
    kept = Selection(storage, [shard for shard, path in enumerate(storage.paths) if own[shard] or path in named])
    for folder in sorted(named.difference(storage.paths)):
        start = folder.rstrip("/") + "/"
        inside = [path for path in storage.paths if path.startswith(start)]
        if inside and not any(path.startswith(start) for path in kept.paths):
            raise DataError("no file in this folder is like the others; leave it out, or name its files", folder)
    stems = {_Name.of(path).stem for path in kept.paths}
    series = {_DIGITS.sub("0", stem) for stem in stems}
    names = {path: _Name.of(path) for path in sorted(set(storage.paths).difference(kept.paths))}
    for path, name in names.items():
        if name.stem not in stems and _DIGITS.search(name.base) and _DIGITS.sub("0", name.stem) in series:
            signature = signature_of(storage.read(storage.paths.index(path), 0, HEAD_BYTES).tobytes())
            unlike = "it is numbered as the data files are, but is unlike them; mend it, or leave it out with a glob"
            raise DataError(signature.cause(among_others=True) if signature else unlike, path)
    report_left_out([path for path, name in names.items() if not _SIDE_NAME.fullmatch(name.base)], "side files")
    return kept


def has_telling_name(path: str) -> bool:
    """Whether its name is that of a side file, or has the suffix of a well-known kind of file."""
    name = _Name.of(path)
    return name.suffix in _KNOWN or bool(_SIDE_NAME.fullmatch(name.base) or _INFO_NAME.fullmatch(name.base))


def report_left_out(paths: Sequence[str], what: str) -> None:
    if paths:
        named = ", ".join(paths[:3]) + (f" and {len(paths) - 3:,} more" if len(paths) > 3 else "")
        logging.getLogger("raydata_feed").warning("left out as %s: %s. To read one, name it in paths", what, named)


def _side_files(found: Found, kind: str) -> tuple[set[str], set[str]]:
    """The side files, and those of them that might be data."""
    if found.names_outright(next(iter(found.files))) and all(map(found.names_outright, found.files)):
        return set(), set()
    if not found.folders and _SIDE_NAME.fullmatch(found.entry.rpartition("/")[2].replace("*", "")):  # as in README*
        return set(), set()
    names = {path: _Name.of(path) for path in found.files}
    known = {path: name for path, name in names.items() if _SIDE_NAME.fullmatch(name.base)}
    rest = {path: name for path, name in names.items() if path not in known}
    if not rest:
        raise NoFilesError(
            f"no file matches {found.entry!r} but side files, such as {min(known)!r}; "
            "check that the data is there, or name such a file in full to read it"
        )
    others = _other_kinds(found, rest, kind)
    rest = {path: name for path, name in rest.items() if path not in others}
    infos = _info_files(rest)
    suffixes = {name.suffix for path, name in rest.items() if path not in infos}
    alike = {path for path, name in known.items() if name.suffix in suffixes - {""}}
    return {*known, *others, *infos}, others | infos | alike


def _info_files(names: dict[str, _Name]) -> set[str]:
    infos = {path for path, name in names.items() if _INFO_NAME.fullmatch(name.base)}
    data = [name for path, name in names.items() if path not in infos] if infos else []
    if not data:
        return set()
    suffixes, numbered = {name.suffix for name in data}, all(_DIGITS.search(name.base) for name in data)
    return {path for path in infos if numbered or names[path].suffix not in suffixes}


def _other_kinds(found: Found, names: dict[str, _Name], kind: str) -> set[str]:
    suffixes = _OTHER_SUFFIXES.get(kind, frozenset())
    others = {path: name for path, name in names.items() if name.suffix in suffixes}
    if kind == "read_text" and _mostly_txt(found, {path: name for path, name in names.items() if path not in others}):
        others |= {path: name for path, name in names.items() if name.suffix in _SCRIPTS or name.base in _SCRIPT_NAMES}
    if kind == "read_parquet":  # whose writers begin the names of all their markers so
        others |= {path: name for path, name in names.items() if name.base.startswith("_") and not name.suffix}
    if len(others) in (0, len(names)):
        return set()
    stems = {name.stem for path, name in names.items() if path not in others}
    series = {_DIGITS.sub("0", stem) for stem in stems}

    def may_be_shard(name: _Name) -> bool:
        if name.stem in stems:  # as 00000.parquet describes 00000.tar
            return False
        return name.suffix in _BINARY_DATA or (name.suffix in _TEXT_DATA and _DIGITS.sub("0", name.stem) in series)

    side = {path for path, name in others.items() if not may_be_shard(name)}
    return side - _of_own_format(found, side, kind)


def _mostly_txt(found: Found, names: dict[str, _Name]) -> bool:
    """Whether these files are a corpus of .txt files, and not one of source code."""
    sizes = {path: found.files[path].size for path, name in names.items() if not _INFO_NAME.fullmatch(name.base)}
    plain = [
        size for path, size in sizes.items() if names[path].suffix == "txt" and names[path].base not in _SCRIPT_NAMES
    ]
    return 2 * len(plain) >= len(sizes) or sum(plain) > 0.9 * sum(sizes.values())


def _of_own_format(found: Found, paths: Collection[str], kind: str) -> set[str]:
    """Those of these files that are data by their first bytes, whatever their names say. The largest are tried."""
    if not paths:
        return set()
    largest = sorted(paths, key=lambda path: (-found.files[path].size, path))[:_CHECKED_FILES]
    storage = storage_of([found._replace(files={path: found.files[path] for path in largest})], DEFAULT)
    heads = storage.first_bytes(HEAD_BYTES)
    return {path for path, head in zip(storage.paths, heads, strict=True) if _is_own(head, path, kind)}


def _is_own(head: bytes, path: str, kind: str) -> bool:
    if signature := signature_of(head):
        return kind in signature.readers and not (signature.short and kind == "read_tokens")
    return kind == "read_jsonl" and suffix_of(path) in ("txt", "log") and head.lstrip(b"\xef\xbb\xbf \r\n")[:1] == b"{"
