"""The `mlgo` program: its commands, and the one place where errors become messages."""

import os
import signal
import sys
from typing import Annotated, NoReturn

import typer

import mlgo
from mlgo.cli import (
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
)
from mlgo.errors import MlgoError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
# In the order that `--help` lists them.
app.command("tune")(tune.command)
app.command("devices")(devices.command)
app.command("shapes")(shapes.command)
app.command("collect")(collect.command)
app.command("import")(import_.command)
app.command("dump")(dump.command)
app.command("train")(train.command)
app.command("export")(export.command)
# So that -3 is a bad size, and not a bad flag.
app.command("predict", context_settings={"ignore_unknown_options": True})(predict.command)
app.command("evaluate")(evaluate.command)
app.command("check")(check.command)
app.command("report")(report.command)
app.command("compare")(compare.command)
app.command("gemm-tuner")(gemm_tuner.command)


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
    try:
        app(prog_name="mlgo")
    except MlgoError as error:
        _fail(str(error))
    except OSError as error:
        _fail(f"{os.fsdecode(error.filename)}: {error.strerror}" if error.filename else str(error))


def _fail(message: str) -> NoReturn:
    sys.exit(f"error: {message}")
