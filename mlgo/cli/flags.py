"""Shows typer the flags that `mlgo.options` declares."""

from collections.abc import Callable, Sequence
from dataclasses import fields, is_dataclass
from functools import wraps
from inspect import Parameter, Signature, signature
from typing import Annotated, Any, get_args, get_type_hints

from typer import Argument, BadParameter, Option

from mlgo.options import Flag


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """A parameter whose type is a class of options becomes one flag for each field, and gets them as one."""
    hints = get_type_hints(command, include_extras=True)
    groups: dict[str, Any] = {name: hint for name, hint in hints.items() if is_dataclass(hint)}
    parameters: list[Parameter] = []
    for name, parameter in signature(command).parameters.items():
        if name in groups:
            parameters += (
                _parameter(field.name, field.type, field.default) for field in fields(groups[name])
            )
        else:
            parameters.append(_parameter(name, hints[name], parameter.default))

    @wraps(command)
    def run(**arguments: Any) -> None:
        for name, group in groups.items():
            values = {field.name: arguments.pop(field.name) for field in fields(group)}
            arguments[name] = group(**{key: value for key, value in values.items() if value is not None})
        command(**arguments)

    del run.__wrapped__
    run.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _parameter(name: str, hint: Any, default: object) -> Parameter:
    kind, flag = get_args(hint)
    if kind == Sequence[str]:  # typer knows only lists, and gives None for an empty one
        kind, default = list[str] | None, None
    hint = Annotated[kind, _for_typer(flag) if isinstance(flag, Flag) else flag]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=hint)


def _for_typer(flag: Flag) -> object:
    name, _, metavar = flag.spelling.partition(" ")
    if not name.startswith("-"):
        return Argument(metavar=name, help=flag.help, show_default=False)
    parser = _reporting(flag.parse) if flag.parse else None
    return Option(name, metavar=metavar or None, help=flag.help, min=flag.least, parser=parser)


def _reporting(parse: Callable[[str], object]) -> Callable[[str], object]:
    """typer would drop the message of a ValueError."""

    def parser(text: str) -> object:
        try:
            return parse(str(text))  # a default comes this way too
        except ValueError as error:
            raise BadParameter(str(error)) from None

    return parser
