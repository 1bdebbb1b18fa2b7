"""What a run may spend: seconds, cells, both or neither."""

import math
import time


class Allowance:
    """A limit that was not given is infinite."""

    def __init__(self, seconds: float, cells: float, *, within: "Allowance | None" = None) -> None:
        self.seconds, self.cells = seconds, cells
        self.started = time.monotonic()
        self.deadline = self.started + seconds
        self.measured = 0
        self._within = within

    @property
    def limited(self) -> bool:
        return min(self.seconds, self.cells) < math.inf

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.started

    @property
    def seconds_left(self) -> float:
        return max(self.deadline - time.monotonic(), 0)

    @property
    def cells_left(self) -> float:
        return self.cells - self.measured

    @property
    def spent(self) -> bool:
        return not (self.seconds_left and self.cells_left)

    def count(self) -> None:
        self.measured += 1
        if self._within:
            self._within.count()

    def part(self, share: float) -> "Allowance":
        """A share of what is left. Cells counted there count here too."""
        cells = self.cells_left * share
        return Allowance(
            self.seconds_left * share, math.ceil(cells) if cells < math.inf else cells, within=self
        )
