"""A config's work folder: where its run started, and upstream's files beside the engine's."""

import dataclasses
import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from .. import _native
from .options import ConfigError

FORMAT_VERSION = 1
PARTIAL = ".partial"
NUMBERED = re.compile(r"(?:epoch|iter)_(\d+)\.pth")


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    """What each start of a run must know before it can read a checkpoint."""

    config: str
    """The name of the dumped config."""
    timestamp: str
    """It names upstream's logs, which a resume goes on with."""
    load_from: str | None = None
    resumed_from: str | None = None
    """The checkpoint of upstream's runner that the run began with."""
    start_epoch: int = 0
    start_iter: int = 0

    @classmethod
    def read(cls, work_dir: Path) -> "RunRecord | None":
        path = work_dir / _native.CONFIG_RUN_FILE
        if not path.exists():
            return None
        try:
            fields = json.loads(path.read_bytes())
            if fields.pop("format_version") > FORMAT_VERSION:
                raise ValueError("it is from a later version of isotrain")
            return cls(**fields)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ConfigError(f"{path} cannot be read: {error}") from None

    def write(self, work_dir: Path) -> None:
        fields = {"format_version": FORMAT_VERSION} | dataclasses.asdict(self)
        with replacing(work_dir / _native.CONFIG_RUN_FILE) as partial:
            partial.write_text(json.dumps(fields, indent=2) + "\n")


@dataclass(frozen=True, kw_only=True)
class Wish:
    """Where the config and the flags say that training should start."""

    load_from: str | None
    resumes: bool
    resume_from: str | None


def has_checkpoint(work_dir: Path) -> bool:
    return any((work_dir / _native.CHECKPOINTS_FOLDER).glob("step-*"))


def last_pth(work_dir: Path) -> Path | None:
    """The newest checkpoint in upstream's form, by either generation's pointer or by its number."""
    pointer = work_dir / "last_checkpoint"
    named = [Path(pointer.read_text().strip())] if pointer.is_file() else []
    # The folder may have been moved or copied since, or the hook may have an `out_dir`.
    places = [work_dir / path.name for path in named]
    places += [path for path in named if not path.with_name(pointer.name).exists()]
    # mmgeneration keeps its checkpoints further down.
    places += [work_dir / "latest.pth", *work_dir.glob("ckpt/*/latest.pth")]
    numbered = filter(None, (NUMBERED.fullmatch(path.name) for path in work_dir.glob("*.pth")))
    places += [work_dir / own[0] for own in sorted(numbered, key=lambda own: -int(own[1]))]
    return next((path.resolve() for path in places if path.is_file()), None)


def plan_start(work_dir: Path, config: str | None, wish: Wish) -> RunRecord:
    """The record of the run that the folder holds, or else that of a new one."""
    stored = RunRecord.read(work_dir)
    if stored and has_checkpoint(work_dir):
        _check_same_start(work_dir, stored, wish)
        return stored
    load_from, source = wish.load_from, wish.resume_from
    is_emptied = stored and not (work_dir / _native.CHECKPOINTS_FOLDER).exists()
    if is_emptied and (last := last_pth(work_dir)):
        raise ConfigError(
            f"the run in {work_dir} has lost its `{_native.CHECKPOINTS_FOLDER}` folder\n"
            f"hint: go on in another --work-dir, with --resume {last}"
        )
    if wish.resumes and not source:
        if stored:
            # Its first start did not get as far as a checkpoint, and any `.pth` is its own.
            load_from, source = stored.load_from, stored.resumed_from
        elif last := last_pth(work_dir):
            source = str(last)
    elif not stored and (last := last_pth(work_dir)) and not _is_same(source, last):
        raise ConfigError(
            f"{work_dir} holds checkpoints of another run, up to {last.name}\n"
            "hint: pass --resume without a file to go on from there, or choose another --work-dir"
        )
    if source and "://" not in source:
        if not Path(source).is_file():
            raise ConfigError(f"there is no checkpoint {source} to resume from")
        source = os.path.realpath(source)
    timestamp = time.strftime("%Y%m%d_%H%M%S")
    return RunRecord(
        config=Path(config).name if config else f"{timestamp}.py",
        timestamp=timestamp,
        load_from=None if source else load_from,
        resumed_from=source,
    )


def _is_same(first: str | None, second: str | Path | None) -> bool:
    return bool(first and second) and os.path.realpath(str(first)) == os.path.realpath(str(second))


def _check_same_start(work_dir: Path, stored: RunRecord, wish: Wish) -> None:
    """The folder's own checkpoint wins, so a wish for other weights would be lost."""
    if wish.resume_from:
        known = [stored.resumed_from, last_pth(work_dir)]
        differs, asked = not any(_is_same(wish.resume_from, own) for own in known), wish.resume_from
    else:
        is_new = wish.load_from != stored.load_from and not stored.resumed_from
        differs, asked = is_new and not wish.resumes, wish.load_from or "no load_from"
    if differs:
        raise ConfigError(
            f"{work_dir} holds a run that did not begin with {asked}\n"
            "hint: pass --resume without a file to go on with it, or choose another --work-dir"
        )


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a path to write to. The file then takes the place of `path`, whole or not at all."""
    partial = path.with_name(f".{path.name}{PARTIAL}")
    _native.check_folder(path)
    try:
        yield partial
        _native.check_folder(path)
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def remove_partial_files(work_dir: Path) -> None:
    for pattern in (f".*.pth{PARTIAL}", f"ckpt/*/.*.pth{PARTIAL}"):
        for path in work_dir.glob(pattern):
            path.unlink()


def _json_logs(work_dir: Path, timestamp: str) -> list[Path]:
    """Those of mmcv's runner, and those of mmengine's."""
    patterns = f"{timestamp}.log.json", f"{timestamp}/vis_data/*.json"
    return [path for pattern in patterns for path in work_dir.glob(pattern)]


def log_sizes(work_dir: Path, timestamp: str) -> dict[str, int]:
    return {path.name: path.stat().st_size for path in _json_logs(work_dir, timestamp)}


def cut_logs(work_dir: Path, timestamp: str, sizes: dict[str, int]) -> None:
    """Drops the lines of the steps that a resume is going to repeat."""
    for path in _json_logs(work_dir, timestamp):
        os.truncate(path, min(sizes.get(path.name, 0), path.stat().st_size))


def with_folder_moved(state: Any, old: str, new: str) -> Any:
    """A hook that knows its best file by an old path would delete it there, in another's folder."""
    if isinstance(state, str):
        # A string may be JSON that holds the path.
        in_json = [json.dumps(f"{folder}/")[:-1] for folder in (old, new)]
        state = state.replace(json.dumps(old), json.dumps(new))
        is_path = state == old or state.startswith(f"{old}/")
        return new + state.removeprefix(old) if is_path else state.replace(in_json[0], in_json[1])
    if isinstance(state, PurePath):
        return type(state)(with_folder_moved(str(state), old, new))
    if isinstance(state, dict):
        return type(state)({key: with_folder_moved(own, old, new) for key, own in state.items()})
    if type(state) in (list, tuple):
        return type(state)(with_folder_moved(own, old, new) for own in state)
    return state


def forget_best_files_elsewhere(messages: dict[str, Any], work_dir: Path) -> None:
    """After a resume from upstream's file, since a hook deletes the last best one for a better."""
    for key in [key for key in messages if key.startswith("best_ckpt")]:
        if work_dir.resolve() not in Path(str(messages[key])).resolve().parents:
            del messages[key]
