"""How large a table of times may be, whether it comes from a file, a store or an array."""

from mlgo.errors import MlgoError

MAX_PROBLEMS = 500_000
MAX_CANDIDATES = 10_000  # in a bench file too; a replay compares every two
MAX_DTYPES = 200  # each is trained apart
MAX_GRID = 15_000_000  # problems × candidates; training keeps about 140 bytes for each, measured or not


class TableSizeError(MlgoError, ValueError):
    """A table of times is past one of these limits."""


def require_countable(problems: int, candidates: int, dtypes: int = 1) -> None:
    """Raise if there are too many of any of these. A reader asks as it meets each, and so stops early."""
    for number, limit, noun in (
        (problems, MAX_PROBLEMS, "problems"),
        (candidates, MAX_CANDIDATES, "candidates"),
        (dtypes, MAX_DTYPES, "data types"),
    ):
        if number > limit:
            raise TableSizeError(
                f"the timings pass the limit of {limit:,} different {noun}: keep only those that matter"
            )


def require_trainable(problems: int, candidates: int) -> None:
    """Raise unless the timings of one data type are few enough to train on."""
    require_countable(problems, candidates)
    if problems * candidates > MAX_GRID:
        raise TableSizeError(
            f"{problems:,} problems by {candidates:,} candidates make {problems * candidates:,} cells, "
            f"measured or not, and the limit for training is {MAX_GRID:,}: train on fewer of either, and "
            "give a candidate the same label on every problem"
        )
