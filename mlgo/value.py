"""Frozen values: for the modules that a prediction imports, and for what is written as JSON.

They behave as frozen dataclasses do, and `dataclasses.replace` takes them. But importing that module and
decorating a dozen classes takes 50 ms, which is most of what a first answer is allowed.
"""

from collections.abc import Callable
from operator import attrgetter
from typing import Any, ClassVar, NoReturn, dataclass_transform


class _DataclassFields:
    """What makes a class a dataclass to the `dataclasses` module, made only if that module asks."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._made: dict[type, object] = {}

    def __get__(self, _: object, cls: type["Value"]) -> object:
        if cls not in self._made:
            from dataclasses import make_dataclass

            self._made[cls] = vars(make_dataclass(cls.__name__, cls._types.items()))["__dataclass_fields__"]
        return self._made[cls]


@dataclass_transform(frozen_default=True)
class Value:
    """Annotations are the fields: keyword-only after `_: "KW_ONLY"`, and compared unless `ignore`d."""

    _types: ClassVar[dict[str, Any]] = {}
    _key: ClassVar[Callable[["Value"], Any]]
    __dataclass_fields__: ClassVar[Any] = _DataclassFields()

    def __init_subclass__(cls, *, kw_only: bool = False, ignore: str = "") -> None:
        super().__init_subclass__()
        marked = dict.fromkeys("_" * kw_only) | cls._types | cls.__annotations__
        cls._types = {name: kind for name, kind in marked.items() if name != "_"}
        cls._key = attrgetter(*(name for name in cls._types if name != ignore))
        parameters = (
            "*" if name == "_" else f"{name}=cls.{name}" if hasattr(cls, name) else name for name in marked
        )
        # Set one by one, instances share their keys, which saves a third of a long list of problems.
        fields = " or ".join(f"put(self, {name!r}, {name})" for name in cls._types)
        source = f"lambda self, {', '.join(parameters)}: {fields} or self.__post_init__()"
        cls.__init__ = eval(source, {"cls": cls, "put": object.__setattr__})  # type: ignore[method-assign]
        cls.__init__.__qualname__ = cls.__name__

    def __post_init__(self) -> None:
        """Raise if the fields are not valid."""

    def __eq__(self, other: object) -> bool:
        key = type(self)._key
        return bool(key(self) == key(other)) if type(other) is type(self) else NotImplemented

    def __hash__(self) -> int:
        return hash(type(self)._key(self))

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"
        )

    def __setattr__(self, name: str, _: object) -> NoReturn:
        raise AttributeError(f"cannot assign to {name}: a {type(self).__name__} is frozen")
