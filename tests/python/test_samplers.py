"""Samplers, and torch's own loader."""

import collections
import itertools
import random

import isotrain
import pytest
import torch
from helpers import assert_resumes, batches_of, linear, regress
from isotrain import DataLoader, Runner
from timm.data.distributed_sampler import RepeatAugSampler
from torch.utils import data

ROWS = list(torch.rand(20, 5, generator=torch.Generator().manual_seed(1)))
NUMBERS = list(range(20))


class ByBudget:
    """It counts its own epochs, and their lengths differ."""

    def __init__(self):
        self.epoch = 0

    def __iter__(self):
        self.epoch += 1
        batch = []
        for index in random.sample(NUMBERS, 20):
            batch.append(index)
            if sum(batch) > 25 * self.epoch:
                yield batch
                batch = []


class Endless:
    def __iter__(self):
        return (random.randrange(20) for _ in itertools.count())


def seeded():
    return torch.Generator().manual_seed(5)


LOADERS = {
    "weighted": lambda **own: DataLoader(
        ROWS, 6, sampler=data.WeightedRandomSampler(range(1, 21), 20), **own
    ),
    "own generator": lambda **own: DataLoader(
        ROWS, 6, sampler=data.RandomSampler(ROWS, generator=seeded()), **own
    ),
    "repeated": lambda **own: DataLoader(
        ROWS,
        6,
        sampler=lambda shard, shards: RepeatAugSampler(ROWS, shards, shard, selected_round=0),
        **own,
    ),
    "budget": lambda **own: DataLoader(ROWS, batch_sampler=ByBudget(), **own),
    "torch's": lambda **own: data.DataLoader(ROWS, 2, shuffle=True, **own),
    "torch's for DDP": lambda **own: data.DataLoader(
        ROWS, 2, sampler=data.DistributedSampler(ROWS, 1, 0), **own
    ),
    "torch's by budget": lambda **own: data.DataLoader(ROWS, batch_sampler=ByBudget(), **own),
}


@pytest.mark.parametrize("name", LOADERS)
def test_a_sampler_keeps_the_bits_on_any_workers_and_after_a_resume(name, tmp_path):
    assert_resumes(lambda workers: LOADERS[name](num_workers=workers), tmp_path)


def test_an_endless_sampler_resumes(tmp_path):
    assert_resumes(
        lambda workers: DataLoader(ROWS, 6, sampler=Endless(), num_workers=workers),
        tmp_path,
        max_epochs=None,
        max_iters=4,
    )


def test_the_weights_that_a_hook_gives_a_sampler_are_resumed(tmp_path):
    class Mines(isotrain.Hook):
        def after_train_iter(self, runner):
            runner.data_loader.sampler.weights[runner.iter] += 1000

    mined = assert_resumes(
        lambda workers: LOADERS["weighted"](num_workers=workers),
        tmp_path / "a",
        hooks=lambda: [Mines()],
    )
    plain = assert_resumes(lambda workers: LOADERS["weighted"](num_workers=workers), tmp_path / "b")
    assert not torch.equal(mined.weight, plain.weight)


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda size, rank: data.DistributedSampler(NUMBERS, size, rank, seed=7),
        lambda size, rank: RepeatAugSampler(list(range(600)), size, rank),
    ],
)
def test_each_shard_gets_the_batches_of_a_process_of_ddp(make, drop_last):
    def loader(size, rank):
        return data.DataLoader(range(600), 3, sampler=make(size, rank), drop_last=drop_last)

    expected = []
    for epoch in range(2):
        processes = [loader(3, rank) for rank in range(3)]
        for process in processes:
            process.sampler.set_epoch(epoch)
        expected += [[batch.tolist() for batch in step] for step in zip(*processes, strict=True)]
    assert batches_of(loader(1, 0), 3, max_epochs=2) == expected


def test_a_sampler_with_its_own_generator_draws_as_in_a_plain_loop():
    def loader():
        return data.DataLoader(
            NUMBERS, 8, sampler=data.WeightedRandomSampler(range(1, 21), 20, generator=seeded())
        )

    plain = loader()
    assert batches_of(loader(), 1, max_epochs=2) == [
        [batch.tolist()] for _ in range(2) for batch in plain
    ]


def test_torchs_batches_are_each_one_shards_and_validation_takes_each_sample_once():
    assert batches_of(data.DataLoader(range(9), 2), 2) == [
        [[0, 1], [2, 3]],
        [[4, 5], [6, 7]],
        [[8]],
    ]
    listed = [[0], [1, 2], [3, 4, 5]]
    assert batches_of(data.DataLoader(NUMBERS, batch_sampler=listed), 2) == [listed[:2], listed[2:]]
    assert batches_of(DataLoader(NUMBERS, batch_sampler=listed), 2) == [
        [[0]],
        [[1], [2]],
        [[3, 4], [5]],
    ]
    assert batches_of(data.DataLoader(list(torch.eye(2)), None), 2) == [[[1, 0], [0, 1]]]
    net = isotrain.DataParallel(linear(), 3, step=regress)
    for sampler, expected in [
        (data.DistributedSampler(NUMBERS, 3, 1), NUMBERS),
        (data.SubsetRandomSampler([3, 5, 8, 9]), [3, 5, 8, 9]),
    ]:
        found = net.predict(
            data.DataLoader(NUMBERS, 3, sampler=sampler), lambda _, batch: batch.tolist()
        )
        assert sorted(found) == expected


def test_a_sampler_that_cannot_be_built_again_or_has_changed_is_refused(tmp_path):
    with pytest.raises(ValueError, match="RepeatAugSampler is for one process.*\n.*lambda shard"):
        batches_of(DataLoader(ROWS, 6, sampler=RepeatAugSampler(ROWS, 1, 0, selected_ratio=2)), 3)
    with pytest.raises(isotrain.Interrupted):
        batches_of(DataLoader(NUMBERS, 4, sampler=NUMBERS), 2, work_dir=tmp_path, time_limit=0)
    with pytest.raises(ValueError, match="sampler gives other indices"):
        batches_of(DataLoader(NUMBERS, 4, sampler=NUMBERS[::-1]), 2, work_dir=tmp_path)
    with pytest.raises(ValueError, match="only one of"):
        DataLoader(NUMBERS, 4, sampler=NUMBERS, shuffle=True)


def test_a_built_in_schedule_goes_by_a_samplers_length():
    rates = collections.defaultdict(list)
    for name, loader in [("plain", DataLoader(ROWS, 6)), ("weighted", LOADERS["weighted"]())]:

        class Notes(isotrain.Hook):
            def before_train_iter(self, runner, name=name):
                rates[name] += runner.current_lr()

        Runner(
            linear(),
            isotrain.SGD(0.1),
            step=regress,
            max_epochs=3,
            hooks=[isotrain.Scheduler("cosine"), Notes()],
        ).run(loader)
    assert rates["weighted"] == rates["plain"] and len(set(rates["plain"])) == 9


def test_ten_billion_indices_need_no_list(tmp_path):
    def train(**more):
        return batches_of(DataLoader(range(10**10), 64), 2, max_epochs=None, max_iters=3, **more)

    whole = train()
    with pytest.raises(isotrain.Interrupted):
        train(work_dir=tmp_path, time_limit=0)
    assert train(work_dir=tmp_path) == whole[1:]
    indices = torch.tensor(whole).flatten()
    assert len(indices.unique()) == 192 and 4e9 < indices.double().mean() < 6e9


def test_a_resume_between_epochs_refuses_another_split_and_names_an_iterator(tmp_path, caplog):
    def train(indices, epochs):
        loader = DataLoader(NUMBERS, 2, sampler=torch.utils.data.SubsetRandomSampler(indices))
        batches_of(loader, 2, work_dir=tmp_path / "split", max_epochs=epochs)

    class Cycling:
        def __init__(self):
            self.indices = itertools.cycle(range(6))

        def __iter__(self):
            return itertools.islice(self.indices, 4)

    train([0, 1, 2, 3], 1)
    with pytest.raises(ValueError, match=r"sampler\.indices` is another than it was"):
        train([4, 5, 6, 7], 2)
    train([0, 1, 2, 3], 2)
    batches_of(DataLoader(NUMBERS, 2, sampler=Cycling()), 2, work_dir=tmp_path / "a", max_epochs=2)
    assert "`sampler.indices` is an iterator" in caplog.text


def test_a_sampler_may_follow_scores_that_a_hook_keeps_in_the_data_set(tmp_path):
    class Hardest:
        def __init__(self, dataset):
            self.dataset = dataset

        def __iter__(self):
            return iter(self.dataset.scores.argsort().tolist())

    class Scores(isotrain.Hook):
        def after_train_iter(self, runner):
            runner.data_loader.dataset.scores[runner.iter] += 100

    def loader(workers):
        dataset = torch.utils.data.Subset(ROWS, range(18))
        dataset.scores = torch.arange(18.0)
        return DataLoader(dataset, 6, sampler=Hardest(dataset), num_workers=workers)

    assert_resumes(loader, tmp_path, hooks=lambda: [Scores()])
