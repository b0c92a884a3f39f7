"""`isotrain export --format mmcv`, for the run of a Python script or a config."""

import json
import sys
from pathlib import Path
from typing import Any

import torch

from .. import _native
from .._base.storable import restored
from .._distributed.job import warn
from .._runner.upstream_files import read_pth
from .folder import NUMBERED, last_pth, replacing
from .options import ConfigError

FILES = {
    "last": _native.WEIGHTS_FILE,
    "best": _native.BEST_WEIGHTS_FILE,
    "ema": _native.EMA_WEIGHTS_FILE,
}


def weights_of(run_dir: Path, choice: str) -> Path:
    """A config's run has upstream's files, whose weights are the average if it keeps one."""
    if choice not in FILES:
        if not Path(choice).exists():
            raise ConfigError(
                f"--weights must be last, best, ema or a path, and there is no {choice}"
            )
        return Path(choice)
    found: list[Path | None] = []
    if (run_dir / _native.CONFIG_RUN_FILE).exists():
        best = sorted(run_dir.glob("best_*.pth"))
        if choice == "best" and len(best) > 1:
            names = ", ".join(path.name for path in best)
            raise ConfigError(f"{run_dir} has several best files: give --weights one of {names}")
        found += [_current_pth(run_dir)] if choice == "last" else best if choice == "best" else []
    for path in [*found, run_dir / FILES[choice]]:
        if path and path.is_file():
            return path
    raise ConfigError(f"{run_dir} has no {choice} weights")


def _newest_state(run_dir: Path) -> dict[str, Any]:
    newest = max((run_dir / _native.CHECKPOINTS_FOLDER).glob("step-*/state.json"), default=None)
    return dict(json.loads(newest.read_bytes())) if newest else {}


def _current_pth(run_dir: Path) -> Path | None:
    """`None` if the run has gone on after its last `.pth`, and has left newer weights."""
    last, own, state = last_pth(run_dir), run_dir / _native.WEIGHTS_FILE, _newest_state(run_dir)
    number = NUMBERED.fullmatch(last.name) if last else None
    if not (last and number and state and own.exists()):
        return last
    reached = state["epoch" if last.name.startswith("epoch") else "step"]
    if int(number[1]) >= reached:
        return last
    # A run that was killed has only the file of an earlier stop. Neither file tells its step.
    if own.stat().st_mtime < last.stat().st_mtime:
        warn(f"the run went on after {last.name}, and was killed: resume it for later weights")
        return last
    warn(f"the run went on after {last.name}, so its last weights are {own.name}, with no average")
    return None


def _meta_of(run_dir: Path) -> dict[str, Any]:
    """The `meta` that the script gave its runner, under the names that both generations read."""
    meta = dict(_newest_state(run_dir).get("metadata") or {})
    described = {key.lower(): meta[key] for key in ("CLASSES", "PALETTE") if key in meta}
    return ({"dataset_meta": described} if described else {}) | meta


def export(flags: dict[str, Any]) -> None:
    run_dir, out = Path(flags["run_dir"]), Path(flags["out"])
    if out.suffix != ".pth":
        raise ConfigError(f"--out must end in .pth, and is {out}")
    if (out.exists() or out.is_symlink()) and not flags["force"]:
        raise ConfigError(f"{out} exists\nhint: choose another --out, or pass --force")
    source = weights_of(run_dir, flags["weights"])
    try:
        if source.suffix == ".pth":
            saved = read_pth(str(source))
            contents = {"meta": saved.get("meta", {}), "state_dict": saved.get("state_dict", saved)}
        else:
            tensors = restored(_native.read_weights(str(source), None)[0])
            contents = {"meta": _meta_of(run_dir), "state_dict": tensors}
        out.parent.mkdir(parents=True, exist_ok=True)
        with replacing(out) as partial, partial.open("wb") as file:
            torch.save(contents, file)
    except (OSError, RuntimeError, ValueError) as error:
        raise ConfigError(f"cannot export {source} to {out}: {error}") from None
    print(f"using the weights in {source}", file=sys.stderr)
    print(f"export: {out}")
