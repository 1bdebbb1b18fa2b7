"""DotMLGO's words and numbers, cut and rounded as ACL's tokenizer does."""

import re
from collections.abc import Collection

from mlgo.errors import FormatError
from mlgo.gemm.features import float32

_INT_MAX = 2**31 - 1
_FLOAT32_MAX = (2 - 2**-23) * 2.0**127

# A word runs to a comma, a newline or a bracket, so a space does not end it.
_TOKEN = re.compile(
    r"[\s,]*+(?:(?P<float>\d*+\.\d*)|(?P<int>\d+)|(?P<word>[\[\]]|[^,\n\[\]]+)|(?P<end>))", re.ASCII
)


class Tokens:
    """A cursor over a file. Each method takes one token or raises, naming its line and column."""

    def __init__(self, text: str, source: str) -> None:
        self._text, self._source = text, source
        self._start = self._end = 0
        self.line = 1
        self._advance()

    @property
    def place(self) -> int:
        return self._start

    def error(self, message: str, place: int | None = None) -> FormatError:
        place = self._start if place is None else place
        line, column = self._text.count("\n", 0, place) + 1, place - self._text.rfind("\n", 0, place)
        return FormatError(f"{self._source}: line {line}, column {column}: {message}")

    def accept(self, word: str) -> bool:
        if found := self._value == word:
            self._advance()
        return found

    def expect(self, *words: str) -> None:
        for word in words:
            self.one_of((word,))

    def one_of(self, words: Collection[str]) -> str:
        if self._value not in words:
            raise self._unexpected(" or ".join(f"'{word}'" for word in words))
        return self._advance()

    def word(self, what: str) -> str:
        if self._kind != "word" or self._value in "[]":
            raise self._unexpected(what)
        return self._advance()

    def integer(self, what: str) -> int:
        """Saturates, as reading a C++ int does."""
        if self._kind != "int":
            raise self._unexpected(f"{what} (a whole number)")
        return min(int(self._advance().lstrip("0")[:11] or 0), _INT_MAX)

    def threshold(self) -> float:
        if self._kind != "float":
            raise self._unexpected("a threshold with a dot and no sign or exponent")
        return _nearest_float32("0" + self._advance())

    def end(self) -> None:
        if self._kind != "end":
            raise self._unexpected("'<heuristic' or the end of the file")

    def _unexpected(self, wanted: str) -> FormatError:
        found = "the end of the file" if self._kind == "end" else ascii(self._value[:40])
        return self.error(f"expected {wanted}, found {found}")

    def _advance(self) -> str:
        """Step to the next token, and return the one left behind."""
        taken = self._value if self._end else ""
        match = _TOKEN.match(self._text, self._end)
        assert match
        assert match.lastgroup
        self._kind: str = match.lastgroup
        self._value: str = match[self._kind].rstrip(" \t\r\v\f")
        self.line += self._text.count("\n", self._start, match.start(self._kind))
        self._start, self._end = match.span(self._kind)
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
