"""The errors that a user can put right. The command line prints them without a traceback."""

import warnings


class MlgoError(Exception):
    """Says what was found, why it matters and what to do."""


class MlgoWarning(UserWarning):
    """Something was set aside, and the work went on without it."""


class FormatError(MlgoError, ValueError):
    """A file is damaged, or not of the kind expected. The message names it."""


def warn(message: str) -> None:
    warnings.warn(message, MlgoWarning, stacklevel=3)
