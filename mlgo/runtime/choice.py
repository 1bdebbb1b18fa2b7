"""A predictor's answer."""

from typing import Literal

from mlgo.gemm.config import Config
from mlgo.value import Value


class Choice(Value):
    """The config to run, where it came from, and why."""

    config: Config
    source: Literal["measured", "tree", "tuned", "default"]
    reason: str
