"""What a search may spend, and whether that goes beyond an earlier search."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple, get_args

if TYPE_CHECKING:
    from mlgo.options import Level
    from mlgo.timings.searches import SearchResult


class Effort(NamedTuple):
    level: Level
    budget: float  # seconds; infinite for no limit
    level_was_given: bool

    def goes_beyond(self, outcome: SearchResult) -> bool:
        """Whether to resume a search. A complete one resumes only for what the user asked for by name."""
        from mlgo.options import Level

        deeper, longer = get_args(Level).index(self.level) > outcome.depth, self.budget > outcome.budget
        if outcome.complete:
            return (deeper and self.level_was_given) or (math.isinf(self.budget) and (deeper or longer))
        return deeper or longer
