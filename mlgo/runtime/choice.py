"""A predictor's answer."""

from dataclasses import dataclass
from typing import Literal

from mlgo.gemm.config import Config


@dataclass(frozen=True, slots=True)
class Choice:
    """The config to run, where it came from, and why."""

    config: Config
    source: Literal["measured", "tree", "tuned", "default"]
    reason: str
