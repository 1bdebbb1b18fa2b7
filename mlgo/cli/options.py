"""Flags that several commands share, so that each means the same everywhere."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

STORE = Path("timings.db")
MODEL = Path("model.json")
HEURISTICS = Path("heuristics.mlgo")
REPORT = Path("report.html")


class Reader(StrEnum):
    ACL = "acl"
    MLGO = "mlgo"


class Layout(StrEnum):
    NHWC = "nhwc"
    NCHW = "nchw"


Json = Annotated[bool, Option("--json", help="Print one JSON value and nothing else on standard output.")]
StorePath = Annotated[Path, Option("--store", metavar="DB", help="The store of timings.")]
ModelPath = Annotated[Path, Option("--model", metavar="JSON", help="The trained model.")]
SetupId = Annotated[
    int | None,
    Option("--setup", metavar="ID", help="Which setup of the store; the last collected by default."),
]
Ip = Annotated[
    str | None, Option("--ip", metavar="NAME", help="The name under which a file holds a GPU's trees: g710.")
]
For = Annotated[
    Reader | None,
    Option("--for", help="Who will read the file. The default is acl for ACL's timings and Mali GPUs."),
]
NoImages = Annotated[bool, Option("--no-images", help="Leave out configs that read the weights as an image.")]
Seed = Annotated[int, Option("--seed", metavar="N", min=0, help="Seeds every random choice.")]
DeviceName = Annotated[
    str | None,
    Option("--device", metavar="D", help="A number from `mlgo devices`, cpu, gpu or part of a name."),
]

Sources = Annotated[
    list[str] | None,
    Argument(
        metavar="SOURCE",
        help="A built-in suite, a shape CSV, an ONNX or TFLite model, an Arm NN profile or an acl_tuner.csv.",
        show_default=False,
    ),
]
Dtypes = Annotated[
    list[str] | None,
    Option(
        "--dtype", metavar="T", help="f32, f16 or qasymm8, in place of the source's own. May be repeated."
    ),
]
LayoutName = Annotated[Layout, Option("--layout", help="The tensor layout that ACL will run.")]
FastMath = Annotated[bool, Option("--fast-math", help="ACL will run with fast math, so with more Winograd.")]
Dims = Annotated[
    list[str] | None,
    Option(
        "--dim", metavar="NAME=N", help="Bind a model's symbolic axis: batch=1, or seq=32,64 for several."
    ),
]
