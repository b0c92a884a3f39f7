"""This process as a rank: how it joins its job, and how it leaves."""

import atexit
import functools
import os
import secrets
import socket
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.util import Finalize
from types import TracebackType
from typing import Any, NoReturn, ParamSpec, TypeVar

import torch.distributed as dist

from .._base import checks as check
from .._base.compiler import never_compiled
from .._base.context import Now
from .._base.errors import Error, Interrupted, NonFiniteError, logger, notes_left_out
from .._native import Heartbeat, Job
from .group import Group
from .link import has_torch_group
from .world import World

P = ParamSpec("P")
R = TypeVar("R")

INTERRUPTED = 75
TIMEOUT = 1800
# What the job has room for, less the rank's name.
LONGEST_CAUSE = 30_000


class _Joined:
    group: Group | None = None
    process = 0
    # The message and the status of the last step or run, if it failed.
    failure: tuple[str, int] | None = None


def init(
    group: "dist.ProcessGroup | None" = None,
    *,
    backend: str = "auto",
    timeout: float = TIMEOUT,
    link_timeout: float = 10,
) -> None:
    """Joins this process to its job. Without this call, the first use of isotrain does.

    Under `isotrain launch`, the launcher's flags decide `backend` and both timeouts.

    Args:
        group: A process group of `torch.distributed`. Its ranks are then the job's, and it
            carries the tensors.
        backend: `"shm"` (shared memory, for one host), `"gloo"` or `"nccl"`. `"auto"` takes
            shared memory within a host, Gloo between hosts, and NCCL for GPUs.
        timeout: The seconds to wait for a rank that is stuck.
        link_timeout: The seconds to wait for a host that is out of reach.

    Raises:
        Error: The process has already joined, by this call or by another use of isotrain.
    """
    if _Joined.group:
        raise Error("isotrain.init must come once, before any other use of isotrain")
    if group is not None:
        check.instance("group", group, dist.ProcessGroup, "a torch.distributed group of this rank")
    backend = check.one_of("backend", backend, ["auto", "shm", "gloo", "nccl"]).title()
    limits = check.number("timeout", timeout), check.number("link_timeout", link_timeout)
    place = _place_in(group) if has_torch_group() else None
    joined = Job(backend, *limits, place)
    _Joined.group, _Joined.process = Group(joined, group), os.getpid()
    atexit.register(_leave)
    # A child of multiprocessing runs these, and not always atexit's.
    Finalize(None, _leave, exitpriority=0)
    sys.excepthook = functools.partial(_end_with, sys.excepthook)
    if group is not None and place and place[:2] != (joined.rank, joined.world_size):
        raise ValueError("group must have the ranks that `isotrain launch` started, in their order")


def _place_in(group: "dist.ProcessGroup | None") -> tuple[int, int, str, str | None]:
    """The rank, the world size, the master, and the job's name if it is all on one host."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    # The master's address leads to the world's rank 0 alone.
    known = os.environ.get("MASTER_ADDR") if dist.get_rank() == 0 else None
    host = known or socket.gethostname()
    master = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    places: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(places, (Job.machine(), master, secrets.token_hex(8)), group)
    on_one_host = len({machine for machine, _, _ in places}) == 1
    return dist.get_rank(group), len(places), places[0][1], places[0][2] if on_one_host else None


def all_ranks() -> Group:
    """The ranks of this process's job."""
    if not _Joined.group:
        init()
    assert _Joined.group
    return _Joined.group


def job() -> Job:
    return all_ranks().job


def is_the_job(group: Group) -> bool:
    """False for the group of a model that this process trains alone."""
    return group is _Joined.group


class InStep:
    world: World | None = None
    """The shards, while they run a step that may call collectives."""


def group_for(what: str) -> Group:
    """The ranks, if this is a place where all of them can call a collective together."""
    joined = all_ranks()
    if os.getpid() != _Joined.process or Now.sample:
        raise Error(f"{what} needs all ranks, and cannot be called from a data set or a fork")
    if Now.step and not InStep.world:
        raise ValueError(f"the step calls {what}, a collective\nhint: pass cross_shard=True")
    return joined


def world_for(what: str) -> World:
    """Those who call a collective together: inside a step the shards, and otherwise the ranks."""
    group = group_for(what)
    if group.job.is_joining and not InStep.world:
        raise Error(
            f"the script calls {what} before its first step, which a new process cannot repeat"
        )
    return InStep.world or World(group)


def warn(message: str) -> None:
    """Once for all ranks, and without joining the job."""
    if (job().rank == 0) if _Joined.group else (os.environ.get("RANK", "0") == "0"):
        logger.warning("%s", message)


@contextmanager
def ending_the_job_on_error() -> Iterator[None]:
    """Keeps the cause for the other ranks, in case the script swallows the exception and exits."""
    _Joined.failure = None
    try:
        yield
    except NonFiniteError:
        # Like `Interrupted`, it comes on all ranks together, so the script may deal with it.
        raise
    except Exception as error:
        _Joined.failure = _cause(error) if job().world_size > 1 else None
        raise


@contextmanager
def patiently(ranks: Job, work: str) -> Iterator[None]:
    """Around work that may take one rank longer than the timeout. It must call no collective."""
    heartbeat = Heartbeat(ranks, work)
    try:
        yield
    finally:
        heartbeat.finish()


def stuck_after_seconds() -> float:
    """The job's timeout, without joining it."""
    return job().timeout if _Joined.group else TIMEOUT


def end_the_job(message: str, status: int = 1) -> NoReturn:
    """From any thread, for a main thread that does not come back."""
    if _Joined.group:
        job().leave((message, status))
    print(f"error: {message}", file=sys.stderr, flush=True)
    os._exit(status)


def _cause(error: BaseException) -> tuple[str, int]:
    if isinstance(error, Interrupted):
        return str(error), INTERRUPTED
    lines = [*traceback.format_exception(error), notes_left_out(error)]
    text = "".join(lines).rstrip().encode(errors="replace")
    if len(text) > LONGEST_CAUSE:
        text = text[: LONGEST_CAUSE // 4] + b"\n  [...]\n" + text[-LONGEST_CAUSE * 3 // 4 :]
    return text.decode(errors="replace"), 1


def _leave() -> None:
    if _Joined.group and os.getpid() == _Joined.process:
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError, AttributeError):
                stream.flush()
        if not _Joined.failure:
            try:
                _Joined.group.close()
            except RuntimeError as error:
                _Joined.failure = str(error), 1
        _Joined.group.job.leave(_Joined.failure)


def _end_with(
    show: Callable[..., object],
    kind: type[BaseException],
    error: BaseException,
    trace: TracebackType | None,
) -> None:
    is_interactive = hasattr(sys, "ps1")
    if not is_interactive:
        _Joined.failure = _cause(error)
        _leave()
    # There is no launcher, and no other rank.
    if isinstance(error, Interrupted) and not is_interactive:
        print(error, file=sys.__stderr__)
        raise SystemExit(INTERRUPTED)
    show(kind, error, trace)
    print(notes_left_out(error), end="", file=sys.stderr)


def get_dist_info() -> tuple[int, int]:
    """Returns this process's rank, and the number of ranks. Without a launcher, they are 0 and 1.

    Examples:
        >>> isotrain.get_dist_info()
        (0, 1)
    """
    return (0, 1) if Now.is_in_stream else (job().rank, job().world_size)


def barrier() -> None:
    """Returns once every rank has called it, or inside a step every shard.

    In a step, it needs `cross_shard=True`.
    """
    group = group_for("barrier")
    if InStep.world:
        never_compiled(World.exchange)(InStep.world, "barrier")
    else:
        group.job.barrier()


def master_only(work: Callable[P, R]) -> Callable[P, R | None]:
    """A decorator that makes a function do nothing on ranks other than 0.

    Args:
        work: The function. It must call no collective, since the other ranks would not join.

    Returns:
        A function that calls it on rank 0, and returns `None` on the other ranks.

    Examples:
        >>> @isotrain.master_only
        ... def announce(text):
        ...     print(text)
        >>> announce("printed once")
        printed once
    """

    @functools.wraps(work)
    def on_master(*args: P.args, **kwargs: P.kwargs) -> R | None:
        return work(*args, **kwargs) if job().rank == 0 else None

    return on_master
