"""Data without indices."""

import itertools
import random

import isotrain
import numpy as np
import pytest
import torch
from helpers import assert_resumes, batches_of, in_pieces, linear, log, regress
from isotrain import DataLoader, Runner, Stream
from torch.utils import data


def noisy(shard, shards, epoch):
    for _ in range(7 + shard):
        yield torch.rand(5) + np.random.rand() + random.random()


class Counting:
    """Its state is exact, unless it has a `memory`."""

    reads = 0

    def __init__(self, shard, memory=0):
        self.shard, self.at, self.memory = shard, 0, memory

    def __iter__(self):
        last = 0
        while self.at < 8:
            self.at += 1
            Counting.reads += 1
            last = torch.rand(5) * self.at + self.shard + self.memory * last
            yield last

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class Unaware(data.IterableDataset):
    def __init__(self, length=25):
        self.length = length

    def __iter__(self):
        return iter(range(self.length))


class Shuffling(data.IterableDataset):
    """It divides itself as under DDP with workers, and shuffles its own list in place."""

    def __init__(self):
        self.rows, self.generator = list(torch.arange(100.0).view(20, 5) / 50), random.Random(0)

    def set_epoch(self, epoch):
        self.generator.seed(epoch)

    def __iter__(self):
        self.generator.shuffle(self.rows)
        worker = data.get_worker_info()
        yield from self.rows[worker.id :: worker.num_workers]


class Rows(data.IterableDataset):
    def __iter__(self):
        return (torch.rand(5) for _ in range(20))


STREAMS = {
    "generator": lambda: Stream(noisy),
    "exact state": lambda: Stream(lambda shard, *_: Counting(shard)),
    "inexact state": lambda: Stream(lambda shard, *_: Counting(shard, 0.5)),
    "divides itself": Shuffling,
    "dealt": Rows,
}


@pytest.mark.parametrize("drop_last", [True, False])
@pytest.mark.parametrize("name", STREAMS)
def test_a_stream_keeps_the_bits_on_any_workers_and_after_a_resume(name, drop_last, tmp_path):
    assert_resumes(
        lambda workers: DataLoader(STREAMS[name](), 6, num_workers=workers, drop_last=drop_last),
        tmp_path,
    )


def test_an_exact_state_spares_reading_again_and_an_inexact_one_is_found_out(tmp_path, caplog):
    def train(memory, **more):
        loader = DataLoader(Stream(lambda shard, *_: Counting(shard, memory)), 1)
        Runner(
            linear(),
            isotrain.SGD(0.01),
            step=regress,
            max_iters=6,
            work_dir=tmp_path / str(memory),
            **more,
        ).run(loader)

    Counting.reads = 0
    with caplog.at_level("INFO"):
        in_pieces(lambda **more: train(0, **more))
        assert "again" not in caplog.text and Counting.reads == 6 * 3
        in_pieces(lambda **more: train(1, **more))
    assert (
        "reading 1 stream again up to batch 5, since their state_dict is not exact" in caplog.text
    )


def test_a_changed_stream_is_refused(tmp_path, caplog):
    def train(scale, **more):
        rows = Stream(lambda *_: (torch.rand(5) * scale for _ in itertools.count()))
        Runner(
            linear(), isotrain.SGD(0.01), step=regress, max_iters=3, work_dir=tmp_path, **more
        ).run(DataLoader(rows, 2))

    with pytest.raises(isotrain.Interrupted):
        train(1, time_limit=0)
    with pytest.raises(ValueError, match="batch 2 of the stream of shard 0 is another"):
        train(2)
    train(2, allow_new_data=True)
    assert "the bits will differ" in caplog.text


def test_the_shortest_stream_ends_an_epoch_unless_the_last_batches_are_kept():
    uneven = Stream(lambda shard, shards, epoch: range(100 * shard, 100 * shard + 5 - 2 * shard))
    assert batches_of(DataLoader(uneven, 4), 2) == [[[0, 1], [100, 101]]]
    assert batches_of(DataLoader(uneven, 4, drop_last=False), 2) == [
        [[0, 1], [100, 101]],
        [[2, 3], [102]],
        [[4]],
    ]
    with pytest.raises(isotrain.Error, match="no batch in epoch 0"):
        batches_of(DataLoader(uneven, 6), 3)


def test_each_sample_of_an_iterable_data_set_comes_once():
    steps = batches_of(DataLoader(Unaware(), 7, drop_last=False), 3)
    assert [sample for step in steps for batch in step for sample in batch] == list(range(25))
    first, second = batches_of(DataLoader(Shuffling(), 20), 4, max_epochs=2)
    assert first != second
    rows = sorted(row.tolist() for row in Shuffling().rows)
    for epoch in first, second:
        assert sorted(row for batch in epoch for row in batch) == rows
    assert batches_of(data.DataLoader(Unaware(7), 2), 2) == [[[0, 1], [2, 3]], [[4, 5], [6]]]


def test_draws_in_a_stream_are_its_own():
    def seeded(shard, shards, epoch):
        random.seed(shard)
        return (random.random() for _ in range(4))

    steps = batches_of(DataLoader(Stream(seeded), 2), 2)
    for shard, generator in enumerate(map(random.Random, range(2))):
        assert [step[shard] for step in steps] == [[generator.random()] for _ in range(4)]
    draws = np.ravel(batches_of(DataLoader(Stream(noisy), 2), 2, max_epochs=2))
    assert len(set(draws)) == len(draws) == 140


@pytest.mark.parametrize("files", [6, 2])
def test_hugging_faces_stream_with_its_shuffle_buffer(files, tmp_path):
    datasets = pytest.importorskip("datasets")

    def make(workers):
        table = datasets.Dataset.from_dict({"x": (np.arange(120).reshape(24, 5) / 60).tolist()})
        shuffled = table.to_iterable_dataset(files).shuffle(seed=1, buffer_size=4)
        return DataLoader(
            shuffled,
            6,
            num_workers=workers,
            drop_last=False,
            collate_fn=lambda rows: torch.tensor([row["x"] for row in rows]),
        )

    assert_resumes(make, tmp_path)
    rows = [
        row[0] for step in batches_of(make(0), 3, max_epochs=2) for batch in step for row in batch
    ]
    assert (
        len(set(rows[:24])) == 24
        and sorted(rows[:24]) == sorted(rows[24:])
        and rows[:24] != rows[24:]
    )


def test_epochs_of_unknown_length_validate_log_and_schedule(tmp_path):
    def train(folder, **more):
        model = linear()
        sgd = torch.optim.SGD(model.parameters(), 0.1)
        growing = Stream(lambda shard, shards, epoch: torch.rand(2 + epoch, 5))
        halving = torch.optim.lr_scheduler.StepLR(sgd, 1, 0.5)
        runner = Runner(
            model,
            sgd,
            step=regress,
            scheduler=halving,
            max_epochs=3,
            shards=2,
            work_dir=folder,
            **more,
        )
        runner.run([DataLoader(growing, 2), DataLoader(Stream(noisy), 4)])
        assert (runner.epoch, runner.iter, runner.max_iters) == (3, 9, None)

    train(tmp_path / "whole")
    in_pieces(lambda **more: train(tmp_path / "parts", **more))
    for folder in tmp_path.iterdir():
        assert [(at["step"], at["lr"]) for at in log(folder, "train")] == [
            (2, 0.1),
            (5, 0.05),
            (9, 0.025),
        ]
        assert [(at["epoch"], at["count"]) for at in log(folder, "val")] == [
            (1, 15),
            (2, 15),
            (3, 15),
        ]
    with pytest.raises(ValueError, match="the data has no length"):
        batches_of(DataLoader(Stream(noisy), 2), 1, scheduler=isotrain.Scheduler("cosine"))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: DataLoader(noisy(0, 1, 0), 2), TypeError, "isotrain.Stream, not generator"),
        (lambda: DataLoader(Stream(noisy), 2, shuffle=True), ValueError, "its own order"),
        (lambda: DataLoader(Stream(noisy), 1), ValueError, "at least the 2 shards"),
        (lambda: DataLoader(Stream(lambda *_: 3), 2), TypeError, "must be iterable, not int"),
        (lambda: len(DataLoader(Stream(noisy), 2)), TypeError, "no length"),
    ],
)
def test_a_wrong_stream_is_named(make, error, message):
    with pytest.raises(error, match=message):
        batches_of(make(), 2)


def test_predict_keeps_the_order_of_a_stream_that_training_would_divide():
    class ByWorker(torch.utils.data.IterableDataset):
        def __iter__(self):
            info = torch.utils.data.get_worker_info()
            return ({"n": n} for n in range(info.id, 14, info.num_workers))

    datasets = pytest.importorskip("datasets")
    table = datasets.Dataset.from_dict({"n": range(14)})
    net = isotrain.DataParallel(linear(), 3)
    for stream in [ByWorker(), table.to_iterable_dataset(1), table.to_iterable_dataset(3)]:
        assert net.predict(DataLoader(stream, 6), lambda _, at: at["n"].tolist()) == [*range(14)]


@pytest.mark.parametrize("shards", [1, 3])
def test_a_worker_init_fn_may_divide_only_by_the_number_of_workers_that_it_asks_for(shards):
    class Slices(data.IterableDataset):
        start, step = 0, 1

        def __iter__(self):
            return iter(range(self.start, 12, self.step or data.get_worker_info().num_workers))

    def samples(settings):
        def start(number):
            info = data.get_worker_info()
            vars(info.dataset).update(settings(number, info))

        steps = batches_of(DataLoader(Slices(), 6, worker_init_fn=start), shards)
        return sorted(np.ravel(steps))

    assert samples(lambda at, info: {"start": at, "step": info.num_workers}) == [*range(12)]
    assert samples(lambda at, _: {"start": at, "step": None}) == [*range(12)]
    assert samples(lambda at, _: {"seed": at, "dice": random.Random(at)}) == [*range(12)]
    with pytest.raises(isotrain.Error, match=r"sets `dataset\.start` by the worker's number"):
        samples(lambda at, _: {"start": at, "step": 2})
