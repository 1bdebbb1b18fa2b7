"""How many cells a store has of each problem, without reading them."""

from functools import cached_property

from mlgo.gemm.problem import Problem
from mlgo.timings.store import Store


class Tallies:
    """Of one setup. The store is read once, at the first question."""

    def __init__(self, store: Store, setup: int) -> None:
        self._store, self._setup = store, setup

    def cells(self, problem: Problem) -> int:
        return self._counts.get((problem.shape, problem.dtype), (0, 0))[0]

    def timings(self, problem: Problem) -> int:
        """Its cells that did not fail."""
        return self._counts.get((problem.shape, problem.dtype), (0, 0))[1]

    @cached_property
    def _counts(self) -> dict[tuple[tuple[int, ...], str], tuple[int, int]]:
        with self._store.database.transaction() as sql:
            rows = sql.execute(
                """SELECT m, n, k, b, dtype, count(*), count(time_us) FROM cells
                JOIN problems ON problems.id = problem WHERE setup = ? GROUP BY problem""",
                (self._setup,),
            )
            return {(tuple(shape), dtype): (cells, timings) for *shape, dtype, cells, timings in rows}
