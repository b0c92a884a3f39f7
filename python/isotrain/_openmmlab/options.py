"""What a config says to the engine: its options, its shards, and what decides the result."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._base import checks as check

KEY = "isotrain"
# `4xb2` is 4 GPUs with 2 samples each. Configs of mmcls and mmgeneration may say `b2x4` for that.
GPUS_IN_NAME = re.compile(r"(?:^|[_-])(?:(\d+)xb\d+|b\d+x(\d+))(?=$|[_.-])")
# These may differ when a run is resumed.
HARMLESS_KEYS = {"test_cfg", "backend_args", "file_client_args", "_scope_"}


class ConfigError(ValueError):
    """The config asks for something that the engine cannot honour."""


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """The keys of a config's `isotrain` dict, which mean what they do for `isotrain.Runner`."""

    shards: int | None = None
    device: str = "auto"
    threads: int = 1
    deterministic: bool = True
    fast_kernels: bool = False
    split_optimizer: bool = False
    on_non_finite: str = "stop"
    checkpoint_every: int | None = None
    keep_last: int = 2
    time_limit: float | None = None
    allow_reshard: bool = False
    allow_new_data: bool = False
    allow_new_model: bool = False
    fingerprints: bool = True
    audit_every: int | None = None

    @classmethod
    def of(cls, given: object) -> "EngineOptions":
        known = [field.name for field in dataclasses.fields(cls)]
        try:
            values = check.mapping(KEY, given)
            for key in values:
                check.one_of(f"each key of {KEY}", key, known)
            options = cls(**values)
            for name in ["shards", "checkpoint_every", "audit_every"]:
                check.optional(check.whole, f"{KEY}.{name}", getattr(options, name))
            for name in ["threads", "keep_last"]:
                check.whole(f"{KEY}.{name}", getattr(options, name))
            for name in (field.name for field in dataclasses.fields(cls) if field.type is bool):
                check.instance(f"{KEY}.{name}", getattr(options, name), bool)
            check.optional(check.number, f"{KEY}.time_limit", options.time_limit)
            check.one_of(f"{KEY}.on_non_finite", options.on_non_finite, ["stop", "skip"])
            check.instance(f"{KEY}.device", options.device, str)
        except (TypeError, ValueError) as error:
            raise ConfigError(str(error)) from None
        return options


def implied_shards(
    filename: str | None, auto_scale_lr: Mapping[str, Any] | None, batch_size: object
) -> tuple[int, str] | None:
    """The GPUs that the config's authors used, and how that is known."""
    if found := GPUS_IN_NAME.search(Path(filename or "").stem):
        return int(found[1] or found[2]), f"the config's name says {found[0].strip('_-')}"
    base = (auto_scale_lr or {}).get("base_batch_size")
    if isinstance(base, int) and isinstance(batch_size, int) and 0 < batch_size <= base:
        why = f"auto_scale_lr.base_batch_size is {base}, and a shard's batch has {batch_size}"
        return (base // batch_size, why) if base % batch_size == 0 else None
    return None


def settings_of(parts: Mapping[str, Any]) -> dict[str, str]:
    """Parts of a config as flat keys, so that a refused resume names the one that has changed."""
    return {key: text for name, value in parts.items() for key, text in _flat(name, value)}


def _flat(name: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, Mapping):
        for key in filter(lambda key: key not in HARMLESS_KEYS, value):
            yield from _flat(f"{name}.{key}", value[key])
    elif isinstance(value, list | tuple) and any(isinstance(own, Mapping | list) for own in value):
        for index, item in enumerate(value):
            yield from _flat(f"{name}.{index}", item)
    elif value is not None:
        yield name, _text(value)


def _text(value: Any) -> str:
    """It is the same in every process, and after the config has been dumped and read again."""
    if isinstance(value, list | tuple | range):
        return f"[{', '.join(map(_text, value))}]"
    if isinstance(value, bool | int | float | str | None):
        return str(value)
    return str(getattr(value, "__name__", type(value).__name__))


def pipelines_in(dataset: Any) -> list[Any]:
    """Those of a data set's config and of the data sets within it. Its paths may change."""
    if isinstance(dataset, list | tuple):
        return [pipeline for own in dataset for pipeline in pipelines_in(own)]
    if not isinstance(dataset, Mapping):
        return []
    inner = pipelines_in([dataset.get("dataset"), dataset.get("datasets")])
    return [dataset["pipeline"], *inner] if "pipeline" in dataset else inner
