"""The `mlgo` program: its commands and their flags, and the one place where errors become messages."""

import os
import signal
import sys
from collections.abc import Callable, Sequence
from dataclasses import fields, is_dataclass
from functools import wraps
from inspect import Parameter, Signature, signature
from typing import Annotated, Any, get_args, get_type_hints

import typer
from typer import Argument, BadParameter, Option

import mlgo
from mlgo.cli import acl, data, trees, tuning
from mlgo.cli.terminal import guard_streams
from mlgo.errors import MlgoError
from mlgo.options import Flag

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
_COMMANDS: dict[str, tuple[Callable[..., None], str]] = {  # as `mlgo --help` lists them
    "tune": (tuning.tune, "Time a network's GEMMs, and write a file that picks kernels."),
    "devices": (data.devices, "List the OpenCL devices."),
    "shapes": (data.shapes, "List a network's GEMMs."),
    "collect": (tuning.collect, "Time kernels, and keep the timings."),
    "import": (data.import_, "Add timings that were made elsewhere."),
    "dump": (data.dump, "Write the timings as a CSV."),
    "train": (trees.train, "Learn trees from the timings, and score them."),
    "export": (trees.export, "Write the trees as a .mlgo file, Python or C."),
    "verify": (tuning.verify, "Measure the gain from using a file."),
    "predict": (trees.predict, "Show what a file picks for a shape."),
    "evaluate": (trees.evaluate, "Score a file on a CSV of timings."),
    "check": (acl.check, "Say what Arm Compute Library would do with a file."),
    "report": (trees.report, "Write the results as one HTML page."),
    "compare": (acl.compare, "Compare the choices of two files, or Arm NN profiles."),
    "agent": (acl.agent, "Compile the program that times ACL on a phone."),
    "gemm-tuner": (acl.gemm_tuner, "Stand in for Arm's GemmTuner.py."),
}


def _print_version(asked: bool) -> None:
    if asked:
        print(f"mlgo {mlgo.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Time GEMM kernels on an OpenCL device, and learn decision trees that pick the fastest.

    Example: mlgo tune resnet50
    """


def main() -> None:
    # SIGTERM unwinds as Ctrl-C does, so that child processes end and drafts are removed.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    guard_streams()
    try:
        app(prog_name="mlgo")
    except MlgoError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        cause = f"{os.fsdecode(error.filename)}: {error.strerror}" if error.filename else error
        sys.exit(f"error: {cause}")


def _with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """The command as typer should see it: a class of options becomes a flag for each of its fields."""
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
    """A parser that reports the message of a ValueError, which typer would drop."""

    def parser(text: str) -> object:
        try:
            return parse(str(text))  # a default comes this way too
        except ValueError as error:
            raise BadParameter(str(error)) from None

    return parser


for _name, (_command, _summary) in _COMMANDS.items():
    # For `predict`, -3 is a bad size, and not a bad flag.
    _settings = {"ignore_unknown_options": _command is trees.predict}
    app.command(_name, short_help=_summary, context_settings=_settings)(_with_flags(_command))
