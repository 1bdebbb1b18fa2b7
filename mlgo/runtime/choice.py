"""A predictor's answer."""

from typing import TYPE_CHECKING, Literal

from mlgo.gemm.config import Config
from mlgo.value import Value

if TYPE_CHECKING:
    from dataclasses import KW_ONLY


class Choice(Value):
    """The config to run, where it came from, and why."""

    config: Config
    source: Literal["measured", "tree", "tuned", "neighbour", "default"]
    reason: str
    _: "KW_ONLY"
    launch: str | None = None  # the tuned work-group; None for the derived one
    miss: str = ""  # why the shape needed tuning, if it did not get it
