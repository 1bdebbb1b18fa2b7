"""Unless it is strict, a predictor warns of trouble with its files or its tuner, and answers all the same."""

from collections.abc import Iterator
from contextlib import contextmanager

from mlgo.errors import MlgoError, warn
from mlgo.runtime.forks import ForkError


@contextmanager
def warn_on_error(consequence: str, *, strict: bool) -> Iterator[list[str]]:
    """Trouble ends the block. It is added to the list that this yields, and warned of with `consequence`."""
    troubles: list[str] = []
    try:
        yield troubles
    except (MlgoError, OSError) as error:
        if strict and isinstance(error, OSError):
            raise MlgoError(str(error)) from None
        if strict or isinstance(error, ForkError):
            raise
        troubles.append(str(error).rstrip("."))
        warn(f"{consequence}: {error}")
