"""Gives a forked worker offsets of its own in the files that are open for reading.

After a fork the processes share each offset, so one's `seek` would move another's `read`.
"""

import fcntl
import os
import stat
from contextlib import suppress
from pathlib import Path

_DESCRIPTORS = Path("/proc/self/fd")


def offsets_of_open_files() -> dict[int, int]:
    """By descriptor, before the fork. It is empty on a system that cannot open them again."""
    offsets, outputs = {}, []
    for output in (1, 2):
        with suppress(OSError):
            outputs.append(os.fstat(output))
    for entry in _DESCRIPTORS.iterdir() if _DESCRIPTORS.is_dir() else []:
        with suppress(OSError):
            descriptor = int(entry.name)
            file, flags = os.fstat(descriptor), fcntl.fcntl(descriptor, fcntl.F_GETFL)
            is_log = flags & (os.O_WRONLY | os.O_APPEND) or any(
                os.path.samestat(file, output) for output in outputs
            )
            if stat.S_ISREG(file.st_mode) and not is_log:
                offsets[descriptor] = os.lseek(descriptor, 0, os.SEEK_CUR)
    return offsets


def reopen(offsets: dict[int, int]) -> None:
    for descriptor, offset in offsets.items():
        # One that another thread has closed meanwhile is in nobody's way.
        with suppress(OSError):
            flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) & ~os.O_NOFOLLOW
            own = os.open(
                _DESCRIPTORS / str(descriptor), flags & (os.O_ACCMODE | getattr(os, "O_DIRECT", 0))
            )
            try:
                os.lseek(own, offset, os.SEEK_SET)
                os.dup2(own, descriptor, os.get_inheritable(descriptor))
            finally:
                os.close(own)
