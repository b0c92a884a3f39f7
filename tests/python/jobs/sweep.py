"""Runs the runner side of every stock config of mmpretrain, mmdet and mmseg: sweep.py [FILTER...]

Each keeps its optimizer wrapper, schedulers, hooks, loops and samplers. A stand-in takes the place
of its model and data, and its schedule is shortened to a few steps for each phase. It is trained by
isotrain on two shards and by mmengine, and the learning rates of all groups must be equal at every
step. Configs whose runner sides are the same are run once.
"""

import collections
import contextlib
import copy
import io
import json
import multiprocessing
import sys
import tempfile
import time
import warnings
from importlib.util import find_spec
from pathlib import Path

import mmengine
import mmengine.runner
import torch
from mmengine.evaluator import BaseMetric
from mmengine.hooks import Hook
from mmengine.model import BaseModel
from mmengine.structures import BaseDataElement
from torch import nn

PACKAGES = ["mmpretrain", "mmdet", "mmseg"]
KEPT = [
    *["default_scope", "runner_type", "optim_wrapper", "param_scheduler", "train_cfg", "val_cfg"],
    *["default_hooks", "custom_hooks", "log_processor", "randomness"],
]
BATCH, STEPS_OF_AN_EPOCH, LEAST_SHARE = 2, 2, 0.97


class ConvNeXtOrBEiT(nn.Sequential):
    """The constructors for layer decay go by a backbone's name."""


@mmengine.MODELS.register_module()
class StandIn(BaseModel):
    """It has the attributes that stock hooks look for."""

    def __init__(self, has_teacher=False):
        super().__init__()
        self.backbone = ConvNeXtOrBEiT(nn.Linear(2, 2), nn.BatchNorm1d(2))
        self.head = self.bbox_head = nn.Linear(2, 1)
        self.head.loss_module = self.loss = nn.Identity()
        self.head.loss_module.queue, self.head.alpha = None, 0.0
        if has_teacher:
            self.teacher, self.student = nn.Linear(1, 1), nn.Linear(1, 1)
            self.semi_test_cfg = {"predict_on": "teacher"}

    def get_layer_depth(self, name):
        return int(not name.startswith("backbone")), 2

    def forward(self, inputs, mode="tensor"):
        outputs = self.head(self.backbone(torch.stack(list(inputs))))
        if mode == "loss":
            return {"loss": outputs.tanh().mean() * 1e-6}
        return [BaseDataElement(score=own) for own in outputs]


@mmengine.DATASETS.register_module()
class StandInData(torch.utils.data.Dataset):
    """It has the methods that stock samplers and hooks call."""

    metainfo = {"classes": ["one"]}  # noqa: RUF012
    pipeline = None

    def __init__(self, count):
        self.count, self.cat_ids = count, [0]

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return {"inputs": torch.tensor([index, 1.0])}

    def full_init(self):
        pass

    def get_data_info(self, index):
        return {"width": 2, "height": 1, "video_length": 1, "images": [{"width": 2, "height": 1}]}

    def get_cat_ids(self, index):
        return [0]

    def update_skip_type_keys(self, keys):
        self.skipped = keys


@mmengine.METRICS.register_module()
class StandInMetric(BaseMetric):
    default_prefix = "stand-in"

    def process(self, data_batch, data_samples):
        self.results += data_samples

    def compute_metrics(self, results):
        return {"acc": 1.0}


class Rates(Hook):
    priority = "LOWEST"

    def __init__(self):
        self.rates = []

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        self.rates.append([runner.optim_wrapper.get_lr(), runner.optim_wrapper.get_momentum()])


def runner_side(path):
    """As JSON, or `None` for a file that is not for training, or that mmengine cannot read."""
    try:
        cfg = mmengine.Config.fromfile(path, import_custom_modules=False).to_dict()
    except (FileNotFoundError, KeyError, RuntimeError):
        return None
    if not all(cfg.get(key) for key in ("model", "train_dataloader", "optim_wrapper", "train_cfg")):
        return None
    side = {key: cfg.get(key) for key in KEPT}
    side["samplers"] = {
        key: cfg["train_dataloader"].get(key) for key in ("sampler", "batch_sampler")
    }
    return json.dumps(side, sort_keys=True, default=str)


def shorten(side):
    """Keeps the order of a schedule's turning points, and puts them two epochs or steps apart."""
    loop, given = side["train_cfg"], side["param_scheduler"] or []
    schedulers = given if isinstance(given, list) else [given]
    length = "max_epochs" if "max_epochs" in loop else "max_iters"
    for by_epoch in (True, False):
        own = [each for each in schedulers if each.get("by_epoch", True) == by_epoch]
        points = {0, *([loop[length]] if by_epoch == (length == "max_epochs") else [])}
        for each in own:
            points |= {each.get("begin", 0), each.get("end", 0), *each.get("milestones", [])}
            points.add(each.get("begin", 0) + each.get("T_max", 0))
        short = {point: 2 * place for place, point in enumerate(sorted(points))}
        for each in own:
            if "T_max" in each:
                begin = each.get("begin", 0)
                each["T_max"] = short[begin + each["T_max"]] - short[begin]
            each.update({key: short[each[key]] for key in ("begin", "end") if key in each})
            if "milestones" in each:
                each["milestones"] = [short[point] for point in each["milestones"]]
        if by_epoch == (length == "max_epochs"):
            loop[length] = short[loop[length]]
    loop.update(val_interval=loop[length], val_begin=1, dynamic_intervals=None)
    for hook in side["custom_hooks"] or []:
        hook.update(
            {key: 1 for key in ("begin_epoch", "begin_iter", "switch_epoch") if key in hook}
        )


def config_of(side, shards, work_dir):
    side = copy.deepcopy(side)
    shorten(side)
    samplers = {key: own for key, own in side.pop("samplers").items() if own}
    sampler = samplers.setdefault("sampler", {"type": "DefaultSampler"})
    data = {"type": "StandInData", "count": BATCH * STEPS_OF_AN_EPOCH * shards}
    if "Source" in sampler["type"] or "SampleSize" in sampler["type"]:
        data = {"type": "ConcatDataset", "datasets": [data] * 2}
    collate = {"collate_fn": {"type": "pseudo_collate"}, "batch_size": BATCH}
    side["train_dataloader"] = {"dataset": data, **samplers, **collate}
    if side["val_cfg"] is not None:
        side["val_dataloader"] = {"dataset": data, "sampler": {"type": "DefaultSampler"}, **collate}
        side["val_evaluator"] = {"type": "StandInMetric"}
    side["default_hooks"]["checkpoint"] |= {"interval": -1, "save_best": None, "rule": None}
    has_teacher = any(hook["type"] == "MeanTeacherHook" for hook in side["custom_hooks"] or [])
    side["model"] = {"type": "StandIn", "has_teacher": has_teacher}
    side |= {"work_dir": work_dir, "log_level": "ERROR", "experiment_name": Path(work_dir).name}
    side["isotrain"] = {"shards": shards, "checkpoint_every": 10**6}
    return mmengine.Config({key: own for key, own in side.items() if own is not None})


def rates_of(runner):
    runner.register_hook(hook := Rates())
    runner.train()
    return hook.rates


def verdict(text):
    from isotrain._openmmlab.options import ConfigError
    from isotrain._openmmlab.v2.command import build_runner

    side = json.loads(text)
    with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as theirs:
        try:
            with (
                contextlib.redirect_stderr(io.StringIO()),
                contextlib.redirect_stdout(io.StringIO()),
            ):
                rates = rates_of(build_runner(config_of(side, 2, ours), {}))
        except ConfigError as error:
            return f"refused: {str(error).partition(',')[0]}"
        except Exception as error:  # noqa: BLE001
            rates = f"FAILED: {error!r:.200}"
        cfg = config_of(side, 1, theirs)
        if cfg.optim_wrapper.get("type") == "AmpOptimWrapper":
            # It needs a GPU.
            cfg.optim_wrapper.type = "OptimWrapper"
            for key in ("loss_scale", "dtype"):
                cfg.optim_wrapper.pop(key, None)
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                expected = rates_of(mmengine.runner.Runner.from_cfg(cfg))
        except Exception as error:  # noqa: BLE001
            return f"not checked, since mmengine fails on the stand-ins too ({error!r:.80})"
    if isinstance(rates, str):
        return rates
    return "equal" if rates == expected and rates else "FAILED: other rates"


def main():
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    # Upstream pauses between epochs, and asks the compiler for its version.
    time.sleep, mmengine.runner.runner.collect_env = lambda _: None, dict
    files = {
        path: package
        for package in PACKAGES
        for path in sorted(Path(find_spec(package).origin).parent.glob(".mim/configs/**/*.py"))
        if "_base_" not in path.parts and all(word in str(path) for word in sys.argv[1:])
    }
    for package in set(files.values()):
        __import__(f"{package}.engine")
        __import__(f"{package}.datasets")
    with multiprocessing.get_context("fork").Pool(maxtasksperchild=20) as pool:
        sides = dict(zip(files, pool.map(runner_side, files, 10), strict=True))
        distinct = sorted(set(filter(None, sides.values())))
        verdicts = dict(zip(distinct, pool.map(verdict, distinct, 1), strict=True))
    counts = collections.defaultdict(collections.Counter)
    for path, side in sides.items():
        if side:
            counts[verdicts[side].partition(" (")[0]][files[path]] += 1
            if verdicts[side] != "equal":
                print(f"{path.name}: {verdicts[side]}", file=sys.stderr)
    print(f"| Outcome | {' | '.join(PACKAGES)} |\n|{' --- |' * (1 + len(PACKAGES))}")
    for outcome, by_package in sorted(counts.items()):
        print(f"| {outcome} | {' | '.join(str(by_package[own]) for own in PACKAGES)} |")
    total, equal = sum(own.total() for own in counts.values()), counts["equal"].total()
    print(f"\n{equal} of {total} configs are equal, with {len(distinct)} distinct runner sides")
    has_failed = any(outcome.startswith("FAILED") for outcome in counts)
    sys.exit(has_failed or equal < LEAST_SHARE * total)


if __name__ == "__main__":
    main()
