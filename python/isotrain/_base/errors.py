"""Exceptions and messages. The native module looks the classes and `log_native` up by name."""

import logging
import sys

logger = logging.getLogger("isotrain")


class _Fallback(logging.Handler):
    """Prints to standard error until the program has set logging up."""

    def emit(self, record: logging.LogRecord) -> None:
        if len(logger.handlers) == 1 and not (logger.propagate and logging.root.handlers):
            start = "warning: " if record.levelno == logging.WARNING else ""
            print(start + self.format(record), file=sys.stderr, flush=True)


logger.addHandler(_Fallback())
logger.setLevel(logger.level or logging.INFO)


class Error(RuntimeError):
    """Training cannot go on: the ranks disagree, or a file or a step is not what it must be."""


class NonFiniteError(Error, FloatingPointError):
    """A loss or a gradient is NaN or infinite.

    The weights are still finite, unless the step has updated them itself.
    """


class Interrupted(KeyboardInterrupt):
    """A signal or the time limit ended the run, after it was saved.

    If nothing catches it, the process exits with status 75.
    """


def log_native(message: str, is_warning: bool = False) -> None:
    logger.log(logging.WARNING if is_warning else logging.INFO, "%s", message)


def count(number: int, noun: str) -> str:
    """Reads like `1 shard` or `2 shards`."""
    return f"{number} {noun}{'' if number == 1 else 's'}"


def add_note(error: BaseException, note: str) -> None:
    """`error.add_note`, which Python 3.10 lacks."""
    error.__dict__.setdefault("__notes__", []).append(note)


def notes_left_out(error: BaseException) -> str:
    """The lines of an exception's notes, on Python 3.10, whose tracebacks do not show them."""
    notes = getattr(error, "__notes__", []) if sys.version_info < (3, 11) else []
    return "".join(f"{note}\n" for note in notes)
