"""The `mlgo` program: its commands, and the one place where errors become messages."""

import os
import signal
import sys
from typing import Annotated, NoReturn

import typer

import mlgo
from mlgo.cli import (
    agent,
    check,
    collect,
    compare,
    devices,
    dump,
    evaluate,
    export,
    gemm_tuner,
    import_,
    predict,
    report,
    shapes,
    train,
    tune,
    verify,
)
from mlgo.cli.flags import with_flags
from mlgo.cli.streams import guard_streams
from mlgo.errors import MlgoError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
_COMMANDS = {  # as `mlgo --help` lists them
    "tune": (tune, "Time a network's GEMMs, and write a file that picks kernels."),
    "devices": (devices, "List the OpenCL devices."),
    "shapes": (shapes, "List a network's GEMMs."),
    "collect": (collect, "Time kernels, and keep the timings."),
    "import": (import_, "Add timings that were made elsewhere."),
    "dump": (dump, "Write the timings as a CSV."),
    "train": (train, "Learn trees from the timings, and score them."),
    "export": (export, "Write the trees as a .mlgo file, Python or C."),
    "verify": (verify, "Measure the gain from using a file."),
    "predict": (predict, "Show what a file picks for a shape."),
    "evaluate": (evaluate, "Score a file on a CSV of timings."),
    "check": (check, "Say what Arm Compute Library would do with a file."),
    "report": (report, "Write the results as one HTML page."),
    "compare": (compare, "Break down an Arm NN profile, or compare two."),
    "agent": (agent, "Compile the program that times ACL on a phone."),
    "gemm-tuner": (gemm_tuner, "Stand in for Arm's GemmTuner.py."),
}
for _name, (_module, _summary) in _COMMANDS.items():
    # For `predict`, -3 is a bad size, and not a bad flag.
    _settings = {"ignore_unknown_options": _module is predict}
    app.command(_name, short_help=_summary, context_settings=_settings)(with_flags(_module.command))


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
        _fail(str(error))
    except OSError as error:
        _fail(f"{os.fsdecode(error.filename)}: {error.strerror}" if error.filename else str(error))


def _fail(message: str) -> NoReturn:
    sys.exit(f"error: {message}")
