"""A loop of its own whose checkpoint has every file and key of format 2."""

import isotrain
import torch
from torch import nn


def ramp(*shape):
    return torch.arange(torch.Size(shape).numel(), dtype=torch.float64).sin().reshape(shape)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen = nn.Parameter(ramp(4, 4), requires_grad=False)
        self.first = self.second = nn.Parameter(ramp(4, 4) / 2)
        self.register_buffer("sparse", torch.eye(4).double().to_sparse())

    def train_step(self, rows):
        return (self.sparse @ self.frozen @ self.first @ self.second @ rows.T - 1).square().mean()

    val_step = train_step


class Counting:
    """A stream that knows its position."""

    def __init__(self, shard, shards, epoch):
        self.rows, self.position = ramp(12, 4)[shard::shards] + epoch, 0

    def __iter__(self):
        while self.position < len(self.rows):
            self.position += 1
            yield self.rows[self.position - 1]

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def train(folder, **more):
    model, notes = Tied(), {"losses": []}
    adam, net = torch.optim.Adam([model.first], 0.1), isotrain.DataParallel(model, 2, seed=0)
    loader = isotrain.DataLoader(isotrain.Stream(Counting), 4, seed=0)
    options = {"max_epochs": 2, "keep_best": "loss", "state": {"adam": adam, "notes": notes}}
    with isotrain.Run(net, loader, work_dir=folder, **options, **more) as run:
        for batch in run.batches():
            notes["losses"].append(net.train_step(batch)["loss"])
            if run.iter % 2:
                adam.step()
            elif not run.iter:
                model.first.data *= 2
                run.validate(isotrain.DataLoader(list(ramp(4, 4)), 4))
                model.first.data /= 2
    return notes["losses"]
