"""replicas.py HOW OUT: models whose steps call collectives or keep state, in 4 shards and in f64.

HOW is `isotrain`; `kill`, which ends the job in the first model that has not had that; or `ddp`.
"""

import copy
import importlib.util
import sys
from pathlib import Path

import isotrain
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
from helpers import KillOnceSaved
from torch import nn
from torch.nn import functional

SHARDS, BATCH, STEPS = 4, 12, 5
HOW, OUT = sys.argv[1], Path(sys.argv[2])


class Seeded(nn.Module):
    """Draws what DDP's process of the same rank draws, also after a collective."""

    calls = 0

    def seed(self):
        self.calls += 1
        torch.manual_seed(100 * self.calls + dist.get_rank())


class ReferenceSyncNorm(nn.BatchNorm2d):
    """DDP refuses torch's own layer on the CPU."""

    def forward(self, x):
        count = x.numel() // x.shape[1] * dist.get_world_size()
        mean = differentiable.all_reduce(x.sum([0, 2, 3], keepdim=True)) / count
        squares = differentiable.all_reduce((x - mean).square().sum([0, 2, 3], keepdim=True))
        self.running_mean.lerp_(mean.detach().flatten(), 0.1)
        self.running_var.lerp_(squares.detach().flatten() / (count - 1), 0.1)
        self.num_batches_tracked += 1
        normed = (x - mean) / (squares / count + self.eps).sqrt()
        return normed * self.weight.view(-1, 1, 1) + self.bias.view(-1, 1, 1)


class ResNet(Seeded):
    def __init__(self):
        super().__init__()
        norm = ReferenceSyncNorm if HOW == "ddp" else nn.SyncBatchNorm

        def layer(inputs):
            return nn.Sequential(nn.Conv2d(inputs, 6, 3, padding=1, bias=False), norm(6))

        self.stem, self.head = layer(1), nn.Linear(6, 4)
        self.blocks = nn.ModuleList(
            nn.Sequential(layer(6), nn.ReLU(), nn.Dropout(0.1), layer(6)) for _ in range(2)
        )

    def forward(self, x):
        self.seed()
        maps = self.stem(x.view(-1, 1, 4, 4)).relu()
        for block in self.blocks:
            maps = (maps + block(maps)).relu()
        return functional.cross_entropy(self.head(maps.mean([2, 3])), x[:, :4].argmax(1))


class Clip(nn.Module):
    def __init__(self):
        super().__init__()
        self.image, self.text = nn.Linear(8, 5), nn.Linear(8, 5)
        self.scale = nn.Parameter(torch.tensor(2.0))
        # It comes to differ between the shards, and is no rank.
        self.positives = 0

    def forward(self, x):
        with torch.no_grad():
            self.scale.clamp_(0, 1.5)
        self.positives += int((x > 0).sum())
        images = functional.normalize(self.image(x[:, :8])) * self.scale
        texts = functional.normalize(self.text(x[:, 8:]))
        labels = torch.arange(len(x)) + dist.get_rank() * len(x)
        return sum(
            functional.cross_entropy(own @ torch.cat(differentiable.all_gather(other)).T, labels)
            for own, other in [(images, texts), (texts, images)]
        )


def gathered(tensor):
    parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, tensor.contiguous())
    return torch.cat(parts)


class MoCo(Seeded):
    def __init__(self):
        super().__init__()
        self.student = nn.Sequential(
            nn.Linear(8, 6, bias=False), nn.BatchNorm1d(6), nn.Linear(6, 4)
        )
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)
        self.register_buffer("queue", functional.normalize(torch.randn(2 * BATCH, 4)))
        self.register_buffer("place", torch.zeros((), dtype=torch.long))

    @torch.no_grad()
    def keys(self, x):
        for slow, fast in zip(self.teacher.parameters(), self.student.parameters(), strict=True):
            slow.data = slow.data * 0.9 + fast.data * 0.1
        order = torch.randperm(len(x) * dist.get_world_size())
        dist.broadcast(order, 0)
        own = slice(dist.get_rank() * len(x), (dist.get_rank() + 1) * len(x))
        keys = functional.normalize(self.teacher(gathered(x)[order[own]]))
        return gathered(keys)[order.argsort()[own]]

    def forward(self, x):
        self.seed()
        queries, keys = functional.normalize(self.student(x[:, :8])), self.keys(x[:, 8:])
        logits = torch.cat([(queries * keys).sum(1, True), queries @ self.queue.clone().T], 1)
        self.queue[self.place : self.place + BATCH] = gathered(keys)
        self.place = (self.place + BATCH) % len(self.queue)
        return functional.cross_entropy(logits / 0.2, torch.zeros(len(x), dtype=torch.long))


class Lstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.hidden = nn.LSTM(4, 4, batch_first=True), None
        self.noise = torch.Generator().manual_seed(3)

    def forward(self, x):
        self.lstm.flatten_parameters()
        x = x.view(-1, 4, 4) + torch.randn(4, generator=self.noise)
        output, hidden = self.lstm(x, self.hidden)
        self.hidden = tuple(part.detach() for part in hidden)
        return functional.mse_loss(output[:, :-1], x[:, 1:])


class Gan(Seeded):
    def __init__(self):
        super().__init__()
        spectral = nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm
        self.maker = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 16))
        self.critic = nn.Sequential(
            spectral[0](nn.Linear(16, 8)), nn.Softplus(), spectral[1](nn.Linear(8, 1, bias=False))
        )

    def train_step(self, real, optimizers):
        self.seed()
        fake = self.maker(torch.randn(len(real), 3))
        both = torch.cat([real, fake.detach()]).requires_grad_()
        scores = self.critic(both)
        (slopes,) = torch.autograd.grad(scores.sum(), both, create_graph=True)
        loss = scores[len(real) :].mean() - scores[: len(real)].mean()
        optimizers["critic"].zero_grad()
        (loss + (slopes.norm(dim=1) - 1).square().mean()).backward()
        nn.utils.clip_grad_norm_(self.critic.parameters(), 0.5)
        optimizers["critic"].step()

        critic = getattr(self.critic, "module", self.critic).requires_grad_(False)
        (-critic(fake).mean()).backward()
        critic.requires_grad_(True)
        if self.calls % 3 == 0:
            optimizers["maker"].step()
            optimizers["maker"].zero_grad()
        self.schedule.step()
        return {"log_vars": {"loss": loss.item()}}


class Llama(nn.Module):
    def __init__(self):
        super().__init__()
        from transformers import LlamaConfig, LlamaForCausalLM

        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
        self.llama = LlamaForCausalLM(LlamaConfig(vocab_size=32, num_hidden_layers=2, **sizes))
        self.llama.gradient_checkpointing_enable()

    def forward(self, x):
        ids = (x.abs() * 100).long() % 32
        output = self.llama(ids, output_hidden_states=True, use_cache=False)
        assert len(output.hidden_states) == 3
        loss = functional.cross_entropy(output.logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())
        # Its mean over all shards, so that they wait for each other with their hooks in place.
        size = differentiable.all_reduce(
            sum(state.square().mean() for state in output.hidden_states)
        )
        return loss + size.square()


MODELS = [ResNet, Clip, MoCo, Lstm, Gan] + [Llama] * bool(importlib.util.find_spec("transformers"))


def build(kind):
    torch.manual_seed(0)
    model = kind().train()

    def sgd(part):
        return torch.optim.SGD([own for own in part.parameters() if own.requires_grad], 0.1, 0.9)

    if kind is not Gan:
        return model, sgd(model)
    optimizers = {"maker": sgd(model.maker), "critic": sgd(model.critic)}
    model.schedule = torch.optim.lr_scheduler.ExponentialLR(optimizers["critic"], 0.8)
    return model, optimizers


def with_ddp(kind, data):
    model, optimizer = build(kind)
    state = model.state_dict(keep_vars=True)
    if kind is Gan:
        model.maker = nn.parallel.DistributedDataParallel(model.maker)
        model.critic = nn.parallel.DistributedDataParallel(model.critic, broadcast_buffers=False)
    else:
        net = nn.parallel.DistributedDataParallel(model)
    for batch in data.split(BATCH):
        own = batch.chunk(SHARDS)[dist.get_rank()]
        if kind is Gan:
            model.train_step(own, optimizer)
        else:
            optimizer.zero_grad()
            net(own).backward()
            optimizer.step()
    if dist.get_rank() == 0:
        torch.save(state if kind is Gan else model.state_dict(), OUT / f"{kind.__name__}.pt")


def with_isotrain(kind, data):
    folder = OUT / kind.__name__
    if (folder / "model.safetensors").exists():
        return
    kills = HOW == "kill" and not folder.exists()
    isotrain.barrier()
    runner = isotrain.Runner(
        *build(kind),
        step=None if kind is Gan else lambda model, batch: model(batch),
        manual_optimization=kind is Gan,
        cross_shard=kind not in (ResNet, Lstm),
        shards=SHARDS,
        max_epochs=1,
        checkpoint_every=2,
        hooks=[KillOnceSaved(3)] * kills,
        work_dir=folder,
        progress=False,
    )
    runner.run(isotrain.DataLoader(data, BATCH, shuffle=False))


torch.set_default_dtype(torch.float64)
samples = torch.randn(STEPS * BATCH, 16, generator=torch.Generator().manual_seed(1))
OUT.mkdir(exist_ok=True)
if HOW == "ddp":
    dist.init_process_group("gloo")
for model_class in MODELS:
    (with_ddp if HOW == "ddp" else with_isotrain)(model_class, samples)
if HOW == "ddp":
    dist.barrier()
