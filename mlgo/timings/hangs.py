"""What a store remembers of the candidates that have hung."""

from mlgo.timings.records import Failure, Fault
from mlgo.timings.store import Store


def hung_candidates(store: Store, setup: int) -> set[str]:
    """Those that hung on any problem."""
    with store.database.transaction() as sql:
        rows = sql.execute(
            """SELECT DISTINCT label, fault, detail FROM cells
            JOIN problems ON problems.id = problem JOIN candidates ON candidates.id = candidate
            WHERE setup = ? AND fault IN (?, ?)""",
            (setup, Fault.TIMEOUT, Fault.STALLED),
        )
        return {label for label, fault, detail in rows if Failure(Fault(fault), detail or "").hung}
