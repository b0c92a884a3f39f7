"""Where a config's job runs: its shards, its processes, its device and its folder."""

import dataclasses
from contextlib import AbstractContextManager
from pathlib import Path

import torch
import torch.distributed as dist

from .. import _native
from .._base.errors import count, logger
from .._device.choice import choose_device
from .._device.device import Device
from .._distributed.group import of_rank_0
from .._distributed.job import InStep, all_ranks
from .._distributed.stand_in import FirstShard
from .._distributed.torch_world import TorchWorld
from .._distributed.world import World
from .folder import RunRecord, Wish, has_checkpoint, plan_start
from .options import KEY, ConfigError, EngineOptions


class Placement:
    def __init__(
        self,
        options: EngineOptions,
        work_dir: str,
        config: str | None,
        implied: tuple[int, str] | None,
        wish: Wish,
    ) -> None:
        """`implied` is the shards that the config implies, with the reason. All ranks call it."""
        self.options, self.work_dir = options, Path(work_dir).absolute()
        group = all_ranks()
        self.job = job = group.job
        try:
            self.device = choose_device(options.device, job)
        except ValueError as error:
            raise ConfigError(str(error)) from None
        Device(self.device).make_current()
        # Initial weights may round by the number of threads too.
        torch.set_num_threads(options.threads)

        is_resumed, stored_shards, record, self._problem = of_rank_0(
            job, self._look_at_folder(config, wish) if job.rank == 0 else None
        )
        self.record = RunRecord(**record)
        self.is_resumed: bool = is_resumed
        """True if the folder has one of the engine's checkpoints to go on from."""
        choices: list[tuple[int | None, str]] = [
            (options.shards, "as asked for"),
            (stored_shards, "as the run in the folder has"),
            implied or (None, ""),
            (job.default_shards, "one for each process, since the config implies no number"),
        ]
        self._asked_shards, self._reason = next((own, why) for own, why in choices if own)
        # A test may run on more processes than training could.
        self.shards: int = max(self._asked_shards, job.world_size)
        self.first_shard = FirstShard(group, self.shards)
        self._shards_world = TorchWorld(self.first_shard, self.device.type)
        self._processes_world = TorchWorld(World(group), self.device.type)

    def deal(self) -> None:
        """Follows a change of the processes."""
        self.first_shard.deal()
        self._processes_world = TorchWorld(World(self.first_shard.group), self.device.type)

    def _look_at_folder(self, config: str | None, wish: Wish) -> list[object]:
        """A problem with the folder counts only for training, so it is kept until then."""
        try:
            record, problem = plan_start(self.work_dir, config, wish), None
        except ConfigError as error:
            record, problem = RunRecord(config="config.py", timestamp="refused"), str(error)
        is_resumed = has_checkpoint(self.work_dir)
        keeps_shards = is_resumed or _native.Trial.current()
        shards = _native.shards_of_run(str(self.work_dir)) if keeps_shards else None
        return [is_resumed, shards, dataclasses.asdict(record), problem]

    def check_for_training(self) -> None:
        if self._problem:
            raise ConfigError(self._problem)
        if self._asked_shards < self.job.world_size:
            raise ConfigError(
                f"{self.job.world_size} processes are too many for"
                f" {count(self._asked_shards, 'shard')} ({self._reason})\nhint: start fewer, or"
                f" train another job with --shards, which is `{KEY}.shards` in a config"
            )

    def announce(self, batch_size: int | None) -> None:
        batch = f" of {count(batch_size, 'sample')}" if batch_size else ""
        processes = "1 process" if self.job.world_size == 1 else f"{self.job.world_size} processes"
        if self.job.rank == 0:
            shards = count(self.shards, "shard")
            logger.info("%s%s (%s), on %s", shards, batch, self._reason, processes)

    @property
    def running_shard(self) -> int:
        """Outside a step, it is the first of this process."""
        return dist.get_rank() if InStep.world else self.first_shard.local[0]

    def among_shards(self) -> AbstractContextManager[None]:
        """Within it, `torch.distributed` says that this process is the first of its shards."""
        return self._shards_world.of_shards()

    def among_processes(self) -> AbstractContextManager[None]:
        """Within it, `torch.distributed` is the processes, as if each were one of the GPUs."""
        return self._processes_world.of_shards()
