"""Exceptions and messages. The native module looks these names up."""

import logging
import sys

logger = logging.getLogger("isotrain")
logger.setLevel(logging.INFO)


class Error(RuntimeError):
    """Training cannot go on: the ranks disagree, or a file or a step is not what it must be."""

    __module__ = "isotrain"


class NonFiniteError(Error, FloatingPointError):
    """A loss or a gradient is NaN or infinite. The weights are still sound."""

    __module__ = "isotrain"


class Interrupted(KeyboardInterrupt):
    """A signal or the time limit ended the run, after it was saved.

    If nothing catches it, the process exits with status 75.
    """

    __module__ = "isotrain"


def tell(message: str, is_warning: bool = False) -> None:
    if logger.hasHandlers():
        logger.log(logging.WARNING if is_warning else logging.INFO, "%s", message)
    elif is_warning or logger.isEnabledFor(logging.INFO):
        print(f"warning: {message}" if is_warning else message, file=sys.stderr, flush=True)
