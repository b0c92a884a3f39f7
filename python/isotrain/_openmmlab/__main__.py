"""One rank of `isotrain train CONFIG.py`, or of `eval` or `export` for a Python run.

The only argument is JSON from `crates/commands/src/openmmlab.rs`: the checked flags, and the
arguments of `init`.
"""

import argparse
import json
import re
import sys
import tempfile
import traceback
from collections.abc import Mapping
from contextlib import redirect_stdout
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from .._distributed.job import end_the_job, init, job
from .._native import work_dir_for
from .export import export, weights_of
from .folder import RunRecord
from .options import KEY, ConfigError
from .run import as_numbers

# The exit status for a wrong command line or config.
USAGE = 2


def _commands_for(path: str) -> Any:
    """The module with the commands of the config's generation."""
    reader = next(filter(find_spec, ["mmengine", "mmcv"]), None)
    if not reader:
        raise ConfigError(
            f"{path} is read by mmengine or by mmcv 1.x, and {sys.executable} has neither\n"
            "hint: install isotrain into the environment in which tools/train.py runs"
        )
    try:
        keys = import_module(reader).Config.fromfile(path, import_custom_modules=False)
    except Exception as error:  # noqa: BLE001
        raise ConfigError(f"{path} cannot be read: {type(error).__name__}: {error}") from None
    if "data" in keys and "train_dataloader" not in keys:
        if not (find_spec("mmcv") and import_module("mmcv").__version__.startswith("1.")):
            raise ConfigError(f"{path} is for OpenMMLab 1.x, and mmcv 1.x is not installed")
        return import_module(".v1.command", __package__)
    if reader != "mmengine":
        raise ConfigError(f"{path} has no `data`, as 1.x needs, and mmengine is not installed")
    return import_module(".v2.command", __package__)


def _read_config(path: str, overrides: list[str]) -> tuple[Any, Any]:
    command = _commands_for(path)
    cfg = command.Config.fromfile(path)
    for override in overrides:
        if not re.match(r"[^=]+=", override):
            raise ConfigError(f"--cfg-options takes KEY=VALUE, and not {override}")
    parser = argparse.ArgumentParser()
    parser.add_argument("options", nargs="*", action=command.DictAction)
    try:
        cfg.merge_from_dict(parser.parse_args(["--", *overrides]).options if overrides else {})
    except (AssertionError, KeyError, TypeError) as error:
        raise ConfigError(f"--cfg-options does not fit the config: {error}") from None
    # Upstream has imported the file's `custom_imports`, but not those of --cfg-options.
    imports = (cfg.get("custom_imports") or {}).get("imports") or []
    if not (cfg.get("custom_imports") or {}).get("allow_failed_imports"):
        for name in [imports] if isinstance(imports, str) else imports:
            import_module(name)
    return cfg, command


def _set_engine_options(cfg: Any, options: Mapping[str, Any]) -> None:
    cfg.merge_from_dict({f"{KEY}.{key}": own for key, own in options.items() if own is not None})


def train(flags: dict[str, Any]) -> None:
    cfg, command = _read_config(flags["config"], flags["cfg_options"])
    default = f"./work_dirs/{Path(flags['config']).stem}"
    cfg.work_dir = work_dir_for(flags["work_dir"] or cfg.get("work_dir") or default)
    if flags["load_from"]:
        cfg.load_from = flags["load_from"]
    engine = {key: own for key, own in flags["engine"].items() if own is not False}
    if engine.pop("nondeterministic", False):
        engine["deterministic"] = False
    _set_engine_options(cfg, engine | flags["verifying"] | {"shards": flags["shards"]})
    command.train(cfg, flags)
    if job().rank == 0:
        print(f"weights: {weights_of(Path(cfg.work_dir).absolute(), 'last')}")


def evaluate(flags: dict[str, Any]) -> None:
    run_dir = Path(flags["run_dir"])
    record = RunRecord.read(run_dir)
    if not record:
        raise ConfigError(f"{run_dir} is not the folder of a config's run")
    weights = weights_of(run_dir, flags["weights"])
    with tempfile.TemporaryDirectory() as logs, redirect_stdout(sys.stderr):
        cfg, command = _read_config(str(run_dir / record.config), flags["cfg_options"])
        cfg.work_dir = logs
        _set_engine_options(cfg, {"device": flags["device"] or "auto"})
        scores = as_numbers(command.evaluate(cfg, str(weights)))
    if job().rank == 0:
        lines = [f"{name}: {value:.4f}" for name, value in scores.items()]
        as_json = json.dumps({"weights": str(weights), "metrics": scores})
        print(as_json if flags["json"] else "\n".join(lines))


def main() -> None:
    request = json.loads(sys.argv[1])
    flags = request["flags"]
    if request["init"]:
        backend, timeout, link_timeout = request["init"]
        init(backend=backend, timeout=float(timeout), link_timeout=float(link_timeout))
    try:
        {"train": train, "eval": evaluate, "export": export}[flags["command"]](flags)
    except ValueError as error:
        # isotrain's own messages name the cause, so only other code's errors get a traceback.
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        if not str(frame.f_globals.get("__package__")).startswith("isotrain"):
            raise
        sys.stdout.flush()
        end_the_job(str(error), USAGE)


if __name__ == "__main__":
    main()
