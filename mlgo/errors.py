"""The errors that a user can put right. The command line prints them without a traceback."""

import inspect
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

_NOT_THE_CALLER = {"mlgo", *sys.stdlib_module_names}


class MlgoError(Exception):
    """Says what was found, why it matters and what to do."""


class MlgoWarning(UserWarning):
    """Something was set aside, and the work went on without it."""


class FormatError(MlgoError, ValueError):
    """A file is damaged, or not of the kind expected. The message names it."""


class ForkError(MlgoError):
    """A forked process wanted the driver. It is raised even where a predictor would warn and go on."""


def warn(message: str) -> None:
    """Warn at the caller's own line, past every frame of mlgo and of the standard library."""
    level, frame = 1, inspect.currentframe()
    while frame and frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _NOT_THE_CALLER:
        level, frame = level + 1, frame.f_back
    warnings.warn(message, MlgoWarning, stacklevel=level)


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
