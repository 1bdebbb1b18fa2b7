"""The errors that a user can put right. The command line prints them without a traceback."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager


class MlgoError(Exception):
    """Says what was found, why it matters and what to do."""


class MlgoWarning(UserWarning):
    """Something was set aside, and the work went on without it."""


class FormatError(MlgoError, ValueError):
    """A file is damaged, or not of the kind expected. The message names it."""


class ForkError(MlgoError):
    """A forked process wanted the driver. It is raised even where a predictor would warn and go on."""


def warn(message: str) -> None:
    warnings.warn(message, MlgoWarning, stacklevel=3)


@contextmanager
def warn_on_error(consequence: str, *, strict: bool) -> Iterator[list[str]]:
    """Unless `strict`, turn an error in the block into a warning, and add it to the list that this yields."""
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
