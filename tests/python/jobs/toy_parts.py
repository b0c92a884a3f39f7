"""A small model, data set and metric for mmengine, as a user's `custom_imports` would have them."""

import itertools

import torch
from mmengine import DATASETS, HOOKS, METRICS, MODELS, Config
from mmengine.dist import all_reduce, get_dist_info, master_only
from mmengine.evaluator import BaseMetric
from mmengine.hooks import Hook
from mmengine.model import BaseModel
from torch import nn

_names = itertools.count()


@MODELS.register_module()
class Toy(BaseModel):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.body = nn.Sequential(
            nn.Linear(5, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(dropout)
        )
        self.head = nn.Linear(8, 3)
        self.rank, self.world_size = get_dist_info()
        self.seen = []

    def forward(self, inputs, labels, place, mode="tensor"):
        logits = self.head(self.body(inputs))
        if mode == "loss":
            assert (self.rank, self.world_size) == get_dist_info() == tuple(place[0].tolist())
            return {"loss_ce": nn.functional.cross_entropy(logits, labels), "peak": logits.max()}
        return [{"is_right": own} for own in (logits.argmax(1) == labels).tolist()]


@MODELS.register_module()
class ToyGan(BaseModel):
    def __init__(self):
        super().__init__()
        self.generator, self.critic = nn.Linear(2, 5), nn.Linear(5, 1)

    def forward(self, inputs, labels, place, mode="tensor"):
        return [{"is_right": own} for own in (self.critic(inputs)[:, 0] > 0).tolist()]

    def train_step(self, data, optim_wrapper):
        fake = self.generator(torch.randn(len(data["inputs"]), 2))
        gap = self.critic(fake.detach()).mean() - self.critic(data["inputs"]).mean()
        optim_wrapper["critic"].update_params(gap)
        fooling = -self.critic(fake).mean()
        optim_wrapper["generator"].update_params(fooling)
        optim_wrapper["critic"].zero_grad()
        return {"loss_gap": gap, "loss_fooling": fooling}


@DATASETS.register_module()
class Points(torch.utils.data.Dataset):
    def __init__(self, count, noise=0.0):
        self.x = torch.randn(count, 5, generator=torch.Generator().manual_seed(count))
        self.noise, self.metainfo = noise, {"classes": ("a", "b", "c")}

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        x = self.x[index] + self.noise * torch.randn(5)
        return {"inputs": x, "labels": x[:3].argmax(), "place": torch.tensor(get_dist_info())}


@METRICS.register_module()
class Share(BaseMetric):
    default_prefix = "toy"

    def process(self, data_batch, data_samples):
        self.results += [own["is_right"] for own in data_samples]

    def compute_metrics(self, results):
        return {"acc": sum(results) / len(results), "samples": len(results)}


@HOOKS.register_module()
class Restless(Hook):
    """It keeps state of several kinds, and steers the optimizer, the data and the model by it."""

    def __init__(self):
        self.epochs, self.losses = 0, []

    def before_train(self, runner):
        self.generator = torch.Generator().manual_seed(1)

    def before_train_epoch(self, runner):
        self.epochs += 1
        runner.train_dataloader.dataset.noise += 0.1
        runner.optim_wrapper.optimizer.param_groups[0]["weight_decay"] += 0.01

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self.losses.append(float(outputs["loss"]))
        draw = torch.rand((), generator=self.generator) + torch.rand(())
        for parameter in runner.model.parameters():
            parameter.data.mul_(1 - 1e-3 * (self.epochs + sum(self.losses) + draw))

    @master_only
    def after_train_epoch(self, runner):
        print("the master was here")


@HOOKS.register_module()
class OnEachShard(Hook):
    """It counts something else on each GPU, and adds that up."""

    def __init__(self):
        self.total = torch.zeros(())

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        self.total += runner.rank == batch_idx % runner.world_size

    def after_train_epoch(self, runner):
        total = self.total.clone()
        all_reduce(total)
        runner.model.module.head.bias.data += total / 100


@HOOKS.register_module()
class OnEachBatch(OnEachShard):
    """It changes each GPU's batch, and adds up what each has seen."""

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        data_batch["inputs"] += runner.rank
        self.total += data_batch["inputs"].mean()


def loader(count, batch_size, shuffle, **dataset):
    return {
        "dataset": {"type": "Points", "count": count, **dataset},
        "batch_size": batch_size,
        "sampler": {"type": "DefaultSampler", "shuffle": shuffle},
        "collate_fn": {"type": "default_collate"},
    }


def config(work_dir, by_epoch=True, **changes):
    """Three epochs, or seven iterations. The keys of `changes` may have dots."""
    loop = {"max_epochs": 3} if by_epoch else {"max_iters": 7, "val_interval": 3}
    cfg = Config(
        {
            "custom_imports": {"imports": ["toy_parts"]},
            "work_dir": str(work_dir),
            # mmengine keeps one logger and one message hub for each name.
            "experiment_name": f"toy{next(_names)}",
            "log_level": "ERROR",
            "randomness": {"seed": 3},
            "model": {"type": "Toy"},
            "train_dataloader": loader(34, 4, True),
            "val_dataloader": loader(11, 2, False),
            "val_evaluator": {"type": "Share"},
            "train_cfg": {"by_epoch": by_epoch, **loop},
            "val_cfg": {},
            "optim_wrapper": {
                "optimizer": {"type": "SGD", "lr": 0.1, "momentum": 0.9},
                "paramwise_cfg": {"bias_lr_mult": 2},
                "clip_grad": {"max_norm": 1},
            },
            "param_scheduler": [
                {"type": "LinearLR", "start_factor": 0.1, "by_epoch": False, "end": 4},
                {"type": "ExponentialLR", "gamma": 0.8, "by_epoch": by_epoch, "end": 100},
            ],
            "log_processor": {"by_epoch": by_epoch},
            "default_hooks": {
                "logger": {"type": "LoggerHook", "interval": 1},
                "checkpoint": {"type": "CheckpointHook", "interval": 2, "by_epoch": by_epoch},
            },
        }
    )
    cfg.merge_from_dict(changes)
    return cfg
