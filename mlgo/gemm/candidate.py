"""One way to run a product, as benches, tables and the learner know it."""

import re
from functools import cached_property

from mlgo.gemm.config import Config, from_label

_NAMED_NUMBER = re.compile(r"([A-Za-z_]*)[^A-Za-z0-9]{0,3}?([0-9]{1,9})")
_MOST_PARAMETERS = 16  # a label with more numbers than this is a hash or a dump, not a list of settings


class Candidate(str):
    """A label, with what it spells. It is compared, sorted and stored as its text, and parsed once."""

    @cached_property
    def config(self) -> Config | None:
        """None if the label is opaque, as a Triton kernel's is."""
        return from_label(self)

    @cached_property
    def kind(self) -> str:
        """What candidates that differ only in their parameters have in common."""
        return self.config.strategy if self.config else re.sub("[0-9]+", "", self)

    @cached_property
    def parameters(self) -> dict[str, int]:
        """A config's fields. An opaque label names its own: `m64_warps4` and `m=64, warps=4` both do."""
        if self.config:
            return {name: int(value) for name, value in vars(self.config).items() if name != "strategy"}
        parameters: dict[str, int] = {}
        for word, digits in _NAMED_NUMBER.findall(self)[:_MOST_PARAMETERS]:
            name = word.strip("_")
            parameters[name if name and name not in parameters else f"#{len(parameters)}"] = int(digits)
        return parameters


ACL_DEFAULT = Candidate("acl-default")
"""Whatever ACL would do with no file. It is timed, learnt and exported like any other candidate."""
