"""Stand-ins for a problem's keys, which note what `valid` asks about them.

Arithmetic on a symbol gives another. A comparison gives a real True or False, as the `Path` dictates. Any
other use would tie the answer to a value that the symbol does not have, so it ends the path.
"""

import ast
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from mlgo.gemm.expression import EXACT, equality, negation, parse
from mlgo.gemm.keys import MAX_DIMENSION, KeyKind, Keys, Value
from mlgo.gemm.problem import Problem

_MOST_TESTS = 40  # on one path
_MOST_CHARACTERS = 1500  # of one expression
_MOST_POWER, _MOST_SHIFT = 4, 52


class Untraceable(BaseException):
    """A symbol was used in a way that no expression can follow. It passes a user's `except Exception`."""

    def __init__(self, reason: str, key: str | None = None) -> None:
        super().__init__(reason)
        self.key = key  # which could be given each of its values in turn


class Path:
    """One run of `valid`. Its first tests come out as `outcomes` say, and the rest as true."""

    def __init__(self, outcomes: Sequence[bool]) -> None:
        self.tests: list[str] = []
        self.ending: Untraceable | None = None  # kept here, since a bare `except` may swallow it
        self._outcomes, self._known = outcomes, dict[str, bool]()

    def decide(self, test: str) -> bool:
        test = ast.unparse(parse(test))
        if test not in self._known:
            if len(self.tests) == _MOST_TESTS:
                self.end(f"it makes more than {_MOST_TESTS} tests in a row")
            outcome = len(self.tests) >= len(self._outcomes) or self._outcomes[len(self.tests)]
            self._known |= {test: outcome, negation(test): not outcome}
            self.tests.append(test)
        return self._known[test]

    def end(self, reason: str, key: str | None = None) -> NoReturn:
        self.ending = self.ending or Untraceable(reason, key)
        raise self.ending


def symbolic_problem(path: Path, keys: Keys, dtype: str, fixed: Mapping[str, Value]) -> Problem:
    """A problem with a symbol for each key that is not `fixed`. No symbol could stand for a flag."""
    flags = set(keys.of_kind(KeyKind.FLAG)) - fixed.keys()

    class SymbolicProblem(Problem):
        def __getattribute__(self, name: str) -> Any:
            if name in flags:
                path.end("it reads a flag", name)
            return super().__getattribute__(name)

    symbols: dict[str, object] = {name: _Word(path, name) for name in keys.of_kind(KeyKind.WORD)}
    symbols |= {name: _Number(path, name, MAX_DIMENSION, key=name) for name in keys.numbers}
    problem = object.__new__(SymbolicProblem)
    vars(problem).update(symbols, **fixed, keys=keys, dtype=dtype)
    return problem


class OutOfRangeError(ArithmeticError):
    """A value is too large for C to follow exactly. No real problem gives one."""


def _ending(use: str) -> Callable[..., NoReturn]:
    def method(symbol: "_Word | _Number", *_: object) -> NoReturn:
        symbol.path.end(f"it {use}", symbol.key if type(symbol) is _Word else None)

    return method


def _look_up(symbol: "_Word | _Number") -> NoReturn:
    symbol.path.end(
        f"it looks {symbol.key or 'a computed number'} up in a set, a dict or a cache", symbol.key
    )


class _Word:
    def __init__(self, path: Path, key: str) -> None:
        self.path, self.key = path, key

    def __eq__(self, other: object) -> bool:
        if type(other) is _Word:
            self.path.end("it compares two words", self.key)
        return isinstance(other, str) and self.path.decide(equality(self.key, str.__str__(other)))

    __hash__ = _look_up
    __repr__ = __format__ = __add__ = __radd__ = _ending("makes text of a word")
    __getattr__ = __getitem__ = __iter__ = __len__ = __contains__ = _ending("looks inside a word")
    __lt__ = __le__ = __gt__ = __ge__ = _ending("sorts a word")
    __class__ = str  # type: ignore[assignment]  # for `isinstance`


def _operators(operation: Callable[["_Number", "_Number"], Any]) -> tuple[Callable[..., Any], ...]:
    """The methods for an operation with the symbol on its left, and on its right."""

    def forward(symbol: "_Number", other: object) -> Any:
        return NotImplemented if (right := symbol.operand(other)) is None else operation(symbol, right)

    def reflected(symbol: "_Number", other: object) -> Any:
        return NotImplemented if (left := symbol.operand(other)) is None else operation(left, symbol)

    return forward, reflected


def _comparison(symbol: str) -> Callable[..., Any]:
    def compare(left: "_Number", right: "_Number") -> bool:
        if left.text == right.text:
            return "=" in symbol and symbol != "!="
        if min(left.most, right.most) > EXACT:  # otherwise, rounding the larger cannot change the outcome
            left = left.exact()
        return left.path.decide(f"({left.text}) {symbol} ({right.text})")

    return _operators(compare)[0]


class _Number:
    """An expression of the keys, or a constant within one."""

    def __init__(
        self,
        path: Path,
        text: str,
        most: float,
        *,
        key: str | None = None,
        constant: float | None = None,
        is_whole: bool = True,
        is_signed: bool = False,
        quotient: tuple["_Number", "_Number"] | None = None,
    ) -> None:
        """`most` bounds its magnitude. `quotient` has the two whole numbers of a true division."""
        if len(text) > _MOST_CHARACTERS:
            path.end("its arithmetic is too long")
        self.path, self.text, self.most, self.key, self.constant = path, text, most, key, constant
        self.is_whole, self.is_signed, self.quotient = is_whole, is_signed, quotient

    def operand(self, other: Any) -> "_Number | None":
        if type(other) is _Number:
            return other
        if not isinstance(other, numbers.Number):
            return None
        if not isinstance(other, numbers.Integral | float):
            self.path.end(f"it computes with a {type(other).__name__}")
        value = max(min(other, 1e300), -1e300) if isinstance(other, float) else int(other)
        if value != value:
            self.path.end("it computes with NaN")
        is_whole = isinstance(value, int)
        text = repr(value if is_whole and abs(value) <= EXACT else float(value))
        return _Number(self.path, text, abs(value), constant=value, is_whole=is_whole, is_signed=value < 0)

    def exact(self) -> "_Number":
        """The same number, on a path where a double holds it exactly."""
        if self.most <= EXACT or not self.is_whole:
            return self
        magnitude = f"abs({self.text})" if self.is_signed else self.text
        if self.constant is not None:
            self.path.end("it computes with a number past 2**53")
        if not self.path.decide(f"{magnitude} < {EXACT}"):
            raise OutOfRangeError
        return _Number(self.path, self.text, EXACT, is_signed=self.is_signed)

    def _joined(self, symbol: str, other: "_Number", most: float, **traits: Any) -> "_Number":
        usual: dict[str, Any] = {
            "is_whole": self.is_whole and other.is_whole,
            "is_signed": self.is_signed or other.is_signed,
        }
        return _Number(self.path, f"({self.text}) {symbol} ({other.text})", most, **usual | traits)

    def _add(self, other: "_Number") -> "_Number":
        if self.is_signed or other.is_signed or not (self.is_whole and other.is_whole):
            self, other = self.exact(), other.exact()
        return self._joined("+", other, self.most + other.most)

    def _subtract(self, other: "_Number") -> "_Number":
        self, other = self.exact(), other.exact()
        return self._joined("-", other, self.most + other.most, is_signed=True)

    def _multiply(self, other: "_Number") -> "_Number":
        if not (self.is_whole and other.is_whole):
            self, other = self.exact(), other.exact()
        elif 1 in (self.constant, other.constant):
            return other if self.constant == 1 else self
        return self._joined("*", other, self.most * other.most)

    def _divide(self, other: "_Number") -> "_Number":
        self, other = self.exact(), other._as_divisor()
        quotient = (self, other) if self.is_whole and other.is_whole else None
        return self._joined("/", other, math.inf, is_whole=False, quotient=quotient)

    def _floor_divide(self, other: "_Number") -> "_Number":
        self, other = self._as_whole(), other._as_whole()._as_divisor()
        return self if other.constant == 1 else self._joined("//", other, self.most)

    def _modulo(self, other: "_Number") -> "_Number | int":
        if other.constant == 1 and self.is_whole:
            return 0
        self, other = self._as_whole(), other._as_whole()._as_divisor()
        return self._joined("%", other, other.most, is_signed=other.is_signed)

    def _bitwise(self, symbol: str, other: "_Number") -> "_Number":
        self, other = self._as_whole(), other._as_whole()
        return self._joined(symbol, other, 2 * max(self.most, other.most))

    def _as_whole(self) -> "_Number":
        if not self.is_whole:
            self.path.end("it takes a fraction for a whole number")
        return self.exact()

    def _as_divisor(self) -> "_Number":
        if not (self if self.constant is None else self.constant):
            raise ZeroDivisionError
        return self.exact()

    def _small(self, count: object, most: int) -> int:
        if type(count) is not int or not 0 <= count <= most:
            self.path.end("it has a power or a shift that is not a small constant")
        return count

    def __pow__(self, power: object) -> Any:
        return math.prod([self._as_whole()] * self._small(power, _MOST_POWER))

    def __lshift__(self, places: object) -> Any:
        return self * 2 ** self._small(places, _MOST_SHIFT)

    def __rshift__(self, places: object) -> Any:
        return self // 2 ** self._small(places, _MOST_SHIFT)

    def __neg__(self) -> "_Number":
        return _Number(self.path, f"-({self.text})", self.most, is_whole=self.is_whole, is_signed=True)

    def __pos__(self) -> "_Number":
        return self

    def __invert__(self) -> Any:
        return -self - 1

    def __abs__(self) -> "_Number":
        return _Number(self.path, f"abs({self.text})", self.most, is_whole=self.is_whole)

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __floor__(self) -> Any:
        return self.quotient[0] // self.quotient[1] if self.quotient else self._as_whole()

    def __ceil__(self) -> Any:
        return -(-self.quotient[0] // self.quotient[1]) if self.quotient else self._as_whole()

    def __bool__(self) -> bool:
        return bool(self != 0)

    __add__, __radd__ = _operators(_add)
    __sub__, __rsub__ = _operators(_subtract)
    __mul__, __rmul__ = _operators(_multiply)
    __truediv__, __rtruediv__ = _operators(_divide)
    __floordiv__, __rfloordiv__ = _operators(_floor_divide)
    __mod__, __rmod__ = _operators(_modulo)
    __and__, __rand__ = _operators(lambda left, right: left._bitwise("&", right))
    __or__, __ror__ = _operators(lambda left, right: left._bitwise("|", right))
    __xor__, __rxor__ = _operators(lambda left, right: left._bitwise("^", right))
    __eq__, __ne__, __lt__, __le__, __gt__, __ge__ = map(_comparison, ("==", "!=", "<", "<=", ">", ">="))
    __hash__ = _look_up
    __index__ = __int__ = __float__ = __trunc__ = __round__ = _ending("needs the value of a number")
    __repr__ = __format__ = _ending("makes text of a number")
    __array_ufunc__ = None  # so that numpy's scalars leave the arithmetic to us
    __class__ = int  # type: ignore[assignment]  # for `isinstance`
