"""What a run may spend: seconds, cells, both or neither."""

import math
import time


class Budget:
    """A limit that was not given is infinite."""

    def __init__(self, seconds: float, cells: float, *, within: "Budget | None" = None) -> None:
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

    def leave_at_least(self, seconds: float) -> None:
        """Put the deadline off if need be, but never to more than the whole budget from now."""
        self.deadline = max(self.deadline, time.monotonic() + min(seconds, self.seconds))

    def count(self) -> None:
        self.measured += 1
        if self._within:
            self._within.count()

    def part(self, share: float) -> "Budget":
        """A share of what is left. Cells counted there count here too."""
        cells = self.cells_left * share
        return Budget(self.seconds_left * share, math.ceil(cells) if cells < math.inf else cells, within=self)
