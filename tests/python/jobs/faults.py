"""faults.py FAULT OUT: a small run in which the last rank meets a fault."""

import contextlib
import os
import signal
import sys
import time

import isotrain
from helpers import Small, points

fault, out = sys.argv[1:]
rank, ranks = isotrain.get_dist_info()


def strikes(name):
    return fault == name and rank == ranks - 1


def the_users_function(*_):
    raise KeyError("the user's own")


class Data:
    data = points()

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        if isotrain.sample_info().epoch == 1:
            if strikes("worker"):
                os.kill(os.getpid(), signal.SIGKILL)
            if strikes("stuck worker"):
                print("stuck", flush=True)
                time.sleep(600)
        return self.data[index]


class Model(Small):
    def forward(self, x):
        logits = super().forward(x)
        if strikes("backward") and isotrain.step_info().step == 3:
            logits.register_hook(the_users_function)
        return logits


class Hook(isotrain.Hook):
    def after_train_iter(self, runner):
        if runner.iter == 3 and (strikes("hook") or strikes("swallowed")):
            the_users_function()
        if runner.iter == 3 and strikes("pause"):
            print("paused", flush=True)
            time.sleep(2)


runner = isotrain.Runner(
    Model(0.2),
    isotrain.Adam(0.01),
    max_epochs=3,
    shards=None if fault == "no work_dir" else 3,
    hooks=[Hook()],
    work_dir=None if strikes("no work_dir") else out,
)
with contextlib.suppress(KeyError if fault == "swallowed" else ()):
    runner.run(isotrain.DataLoader(Data(), 12, num_workers=1))
