"""Two hosts on one machine: network namespaces with a link between them."""

import contextlib
import os
import subprocess
from collections.abc import Iterator

MASTER = "10.0.0.1"


def can_make_hosts() -> bool:
    probe = "unshare --net ip link"
    return subprocess.run(probe, shell=True, capture_output=True, check=False).returncode == 0


def ip(command: str) -> None:
    subprocess.run(["ip", *command.split()], check=True)


@contextlib.contextmanager
def two_hosts(rate: str | None) -> Iterator[list[list[str]]]:
    """Yields what to put before a command to run it on each host. `rate` is in tc's words."""
    names = [f"isotrain-bench-{os.getpid()}-{index}" for index in range(2)]
    cores = sorted(os.sched_getaffinity(0))
    with contextlib.ExitStack() as stack:
        for name in names:
            ip(f"netns add {name}")
            stack.callback(ip, f"netns delete {name}")
        ip(f"link add eth0 netns {names[0]} type veth peer name eth0 netns {names[1]}")
        for number, name in enumerate(names, start=1):
            ip(f"-n {name} address add 10.0.0.{number}/24 dev eth0")
            ip(f"-n {name} link set lo up")
            ip(f"-n {name} link set eth0 up")
            if rate:
                limit = f"tbf rate {rate} burst 2mb latency 50ms"
                ip(f"netns exec {name} tc qdisc add dev eth0 root {limit}")
        # Real hosts share no core.
        own = [",".join(map(str, cores[index::2] or cores)) for index in range(2)]
        yield [
            ["ip", "netns", "exec", name, "taskset", "-c", mask, "env", "GLOO_SOCKET_IFNAME=eth0"]
            for name, mask in zip(names, own, strict=True)
        ]
