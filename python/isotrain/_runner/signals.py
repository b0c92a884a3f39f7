"""Turns a signal into a request to save and stop, with Python's own handlers."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from .._data.workers import STOP_SIGNALS
from .._native import ask_to_stop

# Tools that signal both a process and its group send two at once, which is not a second Ctrl-C.
ECHO_SECONDS = 0.1


@contextmanager
def stopping_on_signals() -> Iterator[None]:
    interrupts: list[float] = []

    def on_signal(number: int, _: object) -> None:
        if number == signal.SIGINT:
            interrupts.append(time.monotonic())
            if interrupts[-1] - interrupts[0] > ECHO_SECONDS:
                raise KeyboardInterrupt
        ask_to_stop(True)

    can_handle = threading.current_thread() is threading.main_thread()
    # Under `nohup`, or if the script has a use for it, a hangup is no request to stop.
    taken = set() if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL else {signal.SIGHUP}
    caught = [number for number in STOP_SIGNALS if can_handle and number not in taken]
    before = {number: signal.signal(number, on_signal) for number in caught}
    try:
        yield
    except KeyboardInterrupt:
        # The request has been met, and must not stop a later run.
        ask_to_stop(False)
        raise
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
