"""DotMLGO's words and numbers, cut and rounded as ACL's tokenizer does."""

import io
import re
from collections.abc import Collection

from mlgo.errors import FormatError
from mlgo.gemm.features import float32

_INT_MAX = 2**31 - 1
_FLOAT32_MAX = (2 - 2**-23) * 2.0**127
_NUMERIC = frozenset("0123456789.")
_END = ""

# A number, a bracket or a word. A word runs to a comma, a bracket or the line's end: a space does not end it.
_TOKEN = re.compile(r"\d*+\.\d*|\d+|[\[\]]|[^\s,](?:[^,\[\]]*[^\s,\[\]])?", re.ASCII)

Position = tuple[int, int]
"""A token's line, and how many tokens follow it there."""


class Tokens:
    """A cursor over a file. Each method takes one token or raises, naming its line and column."""

    def __init__(self, text: str, source: str) -> None:
        self._text, self._source = text, source
        self._lines = enumerate(io.StringIO(text + "\n", newline="\n"), 1)
        self._pending: list[str] = []  # the rest of this line, last first
        self._value, self._line = _END, 1
        self._advance()

    @property
    def place(self) -> Position:
        return self._line, len(self._pending)

    def error(self, message: str, place: Position | None = None) -> FormatError:
        line, following = place or self.place
        text = self._text.split("\n", line)[line - 1]
        at_end = place is None and self._value == _END
        column = len(text) if at_end else [token.start() for token in _TOKEN.finditer(text)][~following]
        return FormatError(f"{self._source}: line {line}, column {column + 1}: {message}")

    def accept(self, word: str) -> bool:
        if found := self._value == word:
            self._advance()
        return found

    def expect(self, *words: str) -> None:
        for word in words:
            if self._value != word:
                raise self._unexpected(f"'{word}'")
            self._advance()

    def one_of(self, words: Collection[str]) -> str:
        if self._value not in words:
            raise self._unexpected(" or ".join(f"'{word}'" for word in words))
        return self._advance()

    def word(self, what: str) -> str:
        if self._value in (_END, "[", "]") or self._value[0] in _NUMERIC:
            raise self._unexpected(what)
        return self._advance()

    def integer(self, what: str) -> int:
        """Saturates, as reading a C++ int does."""
        digits = self._value
        if not (digits.isdigit() and digits.isascii()):
            raise self._unexpected(f"{what} (a whole number)")
        self._advance()
        return int(digits) if len(digits) < 10 else min(int(digits.lstrip("0")[:11] or 0), _INT_MAX)

    def threshold(self) -> float:
        if self._value[:1] not in _NUMERIC or "." not in self._value:
            raise self._unexpected("a threshold with a dot and no sign or exponent")
        return _nearest_float32("0" + self._advance())

    def end(self) -> None:
        if self._value != _END:
            raise self._unexpected("'<heuristic' or the end of the file")

    def _unexpected(self, wanted: str) -> FormatError:
        found = "the end of the file" if self._value == _END else ascii(self._value[:40])
        return self.error(f"expected {wanted}, found {found}")

    def _advance(self) -> str:
        """Step to the next token, and return the one left behind."""
        if not self._pending:
            for number, text in self._lines:
                self._line = number
                if tokens := _TOKEN.findall(text):
                    self._pending = tokens[::-1]
                    break
        taken, self._value = self._value, self._pending.pop() if self._pending else _END
        return taken


def _nearest_float32(digits: str) -> float:
    wide = min(float(digits), _FLOAT32_MAX)
    narrow = float32(wide)
    other = 2 * wide - narrow
    if other != narrow and float32(other) == other:
        # Rounding to a double landed halfway between two float32 values: the digits decide.
        from decimal import Decimal

        if Decimal(digits) != Decimal(wide):
            return max(narrow, other) if Decimal(digits) > Decimal(wide) else min(narrow, other)
    return narrow
