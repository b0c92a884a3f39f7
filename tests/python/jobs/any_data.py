"""Jobs on streams, samplers and data with state, for any number of ranks."""

import os
import random
import sys
import time
from pathlib import Path

import isotrain
import numpy as np
import torch
from helpers import batches_of, linear, regress
from isotrain import DataLoader, Runner, Stream
from test_dataset_state import Changes, Jitter, Mosaic, Rows
from test_samplers import LOADERS
from test_stored_state import Adapted, quantisation_aware
from test_streams import STREAMS, noisy
from torch import nn

case, folder = sys.argv[1], Path(sys.argv[2])
rank, ranks = isotrain.get_dist_info()


class Stops(isotrain.Hook):
    def after_train_iter(self, runner):
        if runner.iter == 1 and "STOP" in os.environ:
            os.kill(os.getpid(), 15)


def train(name, loaders, model=None, step=regress, hooks=(), **more):
    model = model or linear()
    more = {"max_epochs": 2, "shards": 3, "progress": False} | more
    runner = Runner(
        model,
        isotrain.SGD(0.05),
        step=step,
        hooks=[*hooks, Stops()],
        work_dir=folder / name,
        **more,
    )
    try:
        return runner.run(loaders)
    except isotrain.Interrupted:
        isotrain.barrier()
        isotrain._native.ask_to_stop(False)
        isotrain.barrier()


def everything():
    workers = ranks - 1
    for name, make in STREAMS.items():
        train(name, DataLoader(make(), 6, num_workers=workers, drop_last=False))
    for name, make in LOADERS.items():
        train(name, make(num_workers=workers))
    train("mosaic", DataLoader(Rows(Mosaic()), 6, num_workers=workers))
    train("jitter", DataLoader(Rows(Jitter()), 6, num_workers=workers))
    train("changes", DataLoader(Rows(), 6, num_workers=workers), hooks=[Changes()])
    uneven = Stream(lambda shard, *_: Rows().rows[: 4 + shard])
    synced = nn.Sequential(linear(), nn.SyncBatchNorm(3).double())
    train("synced", DataLoader(uneven, 6, drop_last=False), synced)
    train(
        "observers", DataLoader(Rows(), 6), quantisation_aware(), lambda m, x: m(x).square().mean()
    )
    both = [DataLoader(Rows(), 6), {"a": DataLoader(Stream(noisy), 4), "b": DataLoader(Rows(), 4)}]
    train(
        "averaged",
        both,
        Adapted(rank + ("STOP" not in os.environ and ranks == 2)),
        hooks=[isotrain.Ema(0.5, validate=True)],
        keep_best="a/loss",
    )
    net = isotrain.DataParallel(linear(), 3, step=regress)
    assert net.predict(DataLoader(range(10), 4), lambda _, batch: batch.tolist()) == list(range(10))
    with isotrain.Run(net, DataLoader(Rows(), 6), max_epochs=2, progress=False) as run:
        for batch in run.batches():
            net.train_step(batch)
            run.validate(DataLoader(Rows(), 6))
            if rank == ranks - 1:
                run.stop()
    assert run.iter == 1


def unseeded():
    model = nn.Linear(5, 3).double()
    nn.init.ones_(model.weight), nn.init.ones_(model.bias)
    Runner(
        nn.Sequential(nn.Dropout(), model),
        isotrain.SGD(0.1),
        step=regress,
        max_iters=2,
        shards=2,
        work_dir=folder,
    ).run(DataLoader(Rows(), 6))


def split():
    train("split", DataLoader(list(Rows().rows[np.random.default_rng(rank).permutation(18)]), 6))


def sliced():
    class Files(torch.utils.data.IterableDataset):
        def __init__(self):
            self.files = ["a.txt", "b.txt", "c.txt", "d.txt"][rank::ranks]

        def __iter__(self):
            return iter(self.files)

    train("sliced", DataLoader(Files(), 6))


def asks():
    """Both ranks get past the first, which finds itself on the only rank."""

    class Asks(torch.utils.data.IterableDataset):
        def __iter__(self):
            own, count = isotrain.get_dist_info()
            return iter(range(own, 6, count))

    class Knows(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(range(rank, 6, ranks))

    assert batches_of(DataLoader(Asks(), 6), 2) == [[[[0, 1, 2], [3, 4, 5]][rank]]]
    batches_of(DataLoader(Knows(), 2), 2)


def doubtful():
    class Noise(torch.utils.data.IterableDataset):
        def __init__(self):
            self.buffer = np.full(5, rank)

        def __iter__(self):
            return iter(np.random.default_rng().random((6, 5)))

    train("doubtful", DataLoader(Noise(), 6), shards=2)


def alone():
    torch.distributed.init_process_group("gloo")
    net = isotrain.DataParallel(linear(), step=regress)
    with isotrain.Run(net, DataLoader(Rows(), 6), max_epochs=1):
        if rank == 0:
            net.save(folder / "model.safetensors")
        torch.distributed.barrier()


def sampler():
    train("sampler", DataLoader(Rows(), 6, sampler=random.Random(rank).sample(range(18), 18)))


def slow_metric():
    def val_step(model, batch):
        return {"outputs": batch}

    loaders = [DataLoader(Rows(), 6)] * 2
    metrics = [lambda rows: time.sleep(4) or {"rows": len(rows)}]
    assert train("slow", loaders, val_step=val_step, metrics=metrics, max_epochs=1).validation == {
        "rows": 18
    }


def stuck():
    def read(row):
        if isotrain.sample_info().epoch:
            print("stuck", flush=True)
            time.sleep(600)
        return row

    train("stuck", DataLoader(Rows(read), 6, num_workers=int(sys.argv[3])))


globals()[case]()
