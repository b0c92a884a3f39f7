"""The packages of OpenMMLab 1.x, which differ in how they build a model and call it for results."""

import re
import sys
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from ..options import ConfigError


@dataclass(frozen=True)
class Package:
    name: str
    model_builder: str
    trainer: str
    """The function of `apis/train.py` that sets the runner up."""

    def module(self, part: str) -> ModuleType:
        return import_module(f"{self.name}.{part}")

    def fill_in(self, cfg: Any) -> None:
        """mmdetection's configs may refer to their own keys, and to a variable for the data."""
        utils = self.module("utils")
        if self.name == "mmdet" and hasattr(utils, "replace_cfg_vals"):
            filled = utils.replace_cfg_vals(cfg)
            utils.update_data_root(filled)
            cfg._cfg_dict.clear()
            cfg._cfg_dict.update(filled._cfg_dict)

    def build_model(self, cfg: Any) -> Any:
        """As the package's `tools/train.py` does."""
        build = getattr(self.module("models"), self.model_builder)
        if self.name == "mmcls":
            model = build(cfg.model)
        else:
            model = build(cfg.model, train_cfg=cfg.get("train_cfg"), test_cfg=cfg.get("test_cfg"))
        if cfg.get("module_hooks"):
            self.module("utils").register_module_hooks(model, cfg.module_hooks)
        return model

    @property
    def calls_init_weights(self) -> bool:
        """The others' models do so in their constructors."""
        return self.name not in ("mmaction", "mmgen")

    def predict(self, model: Any, batch: dict[str, Any]) -> list[Any]:
        """A result for each sample, as the data set's `evaluate` takes them."""
        if self.name in ("mmcls", "mmaction"):
            return list(model(return_loss=False, **batch))
        results = model(return_loss=False, rescale=True, **batch)
        return results if self.name == "mmseg" else list(map(_with_encoded_masks, results))


def _with_encoded_masks(result: Any) -> Any:
    if isinstance(result, tuple):
        return result[0], import_module("mmdet.core").encode_mask_results(result[1])
    if isinstance(result, dict) and "ins_results" in result:
        return result | {"ins_results": _with_encoded_masks(tuple(result["ins_results"]))}
    return result


# mmocr imports mmdet, so it comes first.
PACKAGES = [
    Package("mmocr", "build_detector", "train_detector"),
    Package("mmgen", "build_model", "train_model"),
    Package("mmseg", "build_segmentor", "train_segmentor"),
    Package("mmdet", "build_detector", "train_detector"),
    Package("mmaction", "build_model", "train_model"),
    Package("mmcls", "build_classifier", "train_model"),
]


def _defines(package: Package, model: str) -> bool:
    """Without an import, since two packages may register hooks of one name."""
    spec = find_spec(package.name)
    starts = r"^class |register_module\(\W*"
    definition = re.compile(rf"({starts}){re.escape(model)}\b".encode(), re.MULTILINE)
    files = Path(spec.origin).with_name("models").rglob("*.py") if spec and spec.origin else []
    return any(definition.search(file.read_bytes()) for file in files)


def _has_registered(package: Package, model: str) -> bool:
    """For a model from `custom_imports`."""
    builder = sys.modules.get(f"{package.name}.models.builder")
    registries = vars(builder).values() if builder else []
    own = (each for each in registries if getattr(each, "scope", None) == package.name)
    return any(model in registry.module_dict for registry in own)


def package_of(cfg: Any) -> Package:
    """A config of 1.x does not name its package, so it is the one that has the model."""
    model = str((cfg.get("model") or {}).get("type"))
    for has in (_has_registered, _defines):
        for package in PACKAGES:
            if has(package, model):
                return package
    names = ", ".join(package.name for package in PACKAGES)
    raise ConfigError(
        f"the model's type {model} is in none of the installed packages among {names}\n"
        "hint: a model of your own needs `custom_imports` in the config"
    )
