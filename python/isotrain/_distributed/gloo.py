"""The store and Gloo of `torch.distributed`, which the native module calls to reach other hosts.

They are separate from any default group that the script makes.
"""

import os
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

# Its stores are public, but not to a type checker.
_c10d: Any = dist

CONNECT_WITHIN = timedelta(minutes=1)
# isotrain keeps the time itself, and can say which rank is late.
FOR_EVER = timedelta(days=365)


class Store:
    """A TCP store. With a `listener`'s descriptor it is the server, and its own first client."""

    def __init__(self, host: str, port: int, listener: int | None) -> None:
        if not dist.is_available():
            raise RuntimeError("this torch was built without torch.distributed")
        self.tcp = _c10d.TCPStore(
            host,
            port,
            is_master=listener is not None,
            timeout=CONNECT_WITHIN,
            wait_for_workers=False,
            master_listen_fd=listener,
        )

    def set(self, key: str, value: str) -> None:
        self.tcp.set(key, value)
        self.tcp.add(f"has/{key}", 1)

    def get(self, key: str) -> str | None:
        """Does not wait for the key, as the store's own `get` would."""
        # torch 2.1 has no `check`, and its `compare_set` crashes on a second thread.
        return self.tcp.get(key).decode() if self.tcp.add(f"has/{key}", 0) else None

    def connect(self, prefix: str, peer: int, count: int, address: str) -> tuple[Any, ...]:
        """A Gloo group, with the time limit for its messages and the options for its sums."""
        gloo: Any = dist.ProcessGroupGloo
        interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
        where = {"interface": interface} if interface else {"hostname": address}
        options = gloo._Options()
        options._devices = [gloo.create_device(**where)]
        options._threads = 1
        options._timeout = CONNECT_WITHIN
        group = gloo(_c10d.PrefixStore(prefix, self.tcp), peer, count, options)
        sum_options = dist.AllreduceOptions()
        sum_options.timeout = FOR_EVER
        return group, FOR_EVER, sum_options


def cut(group: Any) -> None:
    """Ends another thread's waits: Gloo closes all connections when one wait times out."""
    unused_tag = 1
    # A connection that has failed already gives its error at once, and closes no other.
    for peer in set(range(group.size())) - {group.rank()}:
        with suppress(RuntimeError):
            group.recv([torch.empty(1)], peer, unused_tag).wait(timedelta(milliseconds=1))
