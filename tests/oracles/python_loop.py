"""python_loop.py START OPTIMIZER OUT: the run of the Rust test `two_loops`, in the Python loop."""

import sys

import isotrain
import torch
from safetensors.torch import load_file
from torch import nn

start, optimizer, out = sys.argv[1:]
saved = load_file(start)
data = torch.utils.data.TensorDataset(saved.pop("x"), saved.pop("y"))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.norm, self.out = nn.Linear(6, 32), nn.BatchNorm1d(32), nn.Linear(32, 3)
        # tch's layer has none.
        self.norm.num_batches_tracked = None
        # tch makes a bias before its weight, and the gradient's norm is summed in that order.
        for layer in [self.hidden, self.out]:
            layer._parameters["weight"] = layer._parameters.pop("weight")

    def train_step(self, batch):
        hidden = nn.functional.dropout(self.norm(self.hidden(batch[0])).relu(), 0.25, self.training)
        return nn.functional.cross_entropy(self.out(hidden), batch[1])

    val_step = train_step


model = Model()
assert not model.load_state_dict(saved, strict=False).missing_keys
optimizers = {
    "sgd": isotrain.SGD(0.1, 0.9, nesterov=True, weight_decay=0.01),
    "adamw": isotrain.AdamW(0.01, weight_decay=0.1),
}
hooks = [isotrain.Scheduler("exponential", gamma=0.9), isotrain.Ema(0.75)]
options = {"max_epochs": 3, "shards": 5, "seed": 11, "clip_norm": 0.5, "progress": False}
runner = isotrain.Runner(model, optimizers[optimizer], hooks=hooks, work_dir=out, **options)
runner.run([isotrain.DataLoader(data, 23, seed=4), isotrain.DataLoader(data, 40, shuffle=False)])
