"""Files that are not UTF-8.

A code page such as Latin-1 has ASCII's separators, so its files split into blocks and only their text columns are
converted. A file in any other encoding is a stream that is converted whole.
"""

from __future__ import annotations

import codecs
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from raydata_feed.errors import Option
from raydata_feed.storage.base import Ints, Storage
from raydata_feed.storage.compression import Compression, InflateError, Inflater

_STEP = 1 << 20
_NAME_IT = "; pass the file's " + Option("encoding") + ", such as 'utf-8'"
_MARK = "raydata_feed.mark"
# What does not decode becomes a byte that is not UTF-8, so that its record fails, and no other.
codecs.register_error(_MARK, lambda error: ("\udcff", getattr(error, "end", 0)))


class Encoding:
    def __init__(self, name: str):
        if not isinstance(name, str):
            raise TypeError(f"encoding is {name!r}; it must be a name such as 'latin-1'")
        try:
            b"\n".decode(name, "ignore")
        except LookupError:
            raise ValueError(f"encoding is {name!r}; it must be a text encoding such as 'latin-1'") from None
        self.name, self.utf8 = name, codecs.lookup(name).name in ("utf-8", "utf-8-sig")
        decoder = codecs.getincrementaldecoder(name)
        letters = [] if self.utf8 else [decoder("replace").decode(bytes([byte])) for byte in range(256)]
        self.code_page = all(letters) and letters[:128] == list(map(chr, range(128)))
        self.streamed = not self.utf8 and not self.code_page
        self.parsed = name if self.code_page else "utf-8"  # of the bytes that the parser sees
        self.undefined = bytes(byte for byte, letter in enumerate(letters) if letter == "\ufffd")
        self._widths: NDArray[np.uint8] = np.array([len(letter.encode()) for letter in letters], np.uint8)

    def to_utf8(self, text: memoryview, offsets: Ints) -> tuple[bytes, Ints]:
        """A code page's text as UTF-8, and where the same offsets then lie."""
        ends = np.zeros(len(text) + 1, np.int64)
        np.cumsum(self._widths[np.frombuffer(text, np.uint8)], out=ends[1:])
        return str(text, self.name).encode(), ends[offsets]

    def refusal(self, found: bytes) -> str:
        examples = ", 'cp1252' (Excel on Windows), 'latin-1' or 'utf-16'"
        return f"{found[:40]!r} is not {self.name} text" + _NAME_IT + examples


class Contents(Inflater):
    """A file's bytes in order, inflated if it is compressed, and as UTF-8 if its encoding makes it a stream."""

    def __init__(self, storage: Storage, shard: int, compression: Compression, encoding: Encoding):
        super().__init__(storage, shard, compression)
        self._decoder = codecs.getincrementaldecoder(encoding.name)(_MARK) if encoding.streamed else None

    def inflate(self, stop: int) -> Iterator[bytes]:
        parts = self._plain(stop) if self._compression == Compression.PLAIN else super().inflate(stop)
        if self._decoder is None:
            yield from parts
            return
        try:
            for part in parts:
                yield self._decoder.decode(part).encode(errors="surrogateescape")
            if stop >= self._size:
                yield self._decoder.decode(b"", True).encode(errors="surrogateescape")
        except UnicodeError as error:
            raise InflateError(str(error) + _NAME_IT + " or 'utf-16-le'") from None

    def _plain(self, stop: int) -> Iterator[bytes]:
        while self._file.offset < min(stop, self._size):
            yield self._file.read(min(stop - self._file.offset, _STEP)).tobytes()
