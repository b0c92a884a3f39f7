"""Data sets and collators that have generators or other state, and what hooks change in them."""

import functools
import multiprocessing
import random
import time

import isotrain
import numpy as np
import pytest
import torch
from helpers import assert_resumes, assert_same, batches_of, in_pieces, linear, regress
from isotrain import DataLoader, Runner
from isotrain._parallel import short_batch
from torch import nn


class Rows(torch.utils.data.Dataset):
    def __init__(self, transform=None):
        self.rows = torch.rand(18, 5, generator=torch.Generator().manual_seed(1))
        self.transform, self.scale = transform, 1.0

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = self.rows[index] * self.scale
        return self.transform(row) if self.transform else row


class Jitter:
    def __init__(self):
        self.generators = random.Random(0), np.random.RandomState(0), np.random.default_rng()
        self.torchs, self.lazy = torch.Generator().manual_seed(0), None

    def __call__(self, row):
        self.lazy = self.lazy or random.Random(0)
        draws = [generator.random() for generator in [*self.generators, self.lazy]]
        return torch.tensor([*draws, torch.rand((), generator=self.torchs)])


class Mosaic:
    def __init__(self):
        self.earlier = []

    def __call__(self, row):
        self.earlier = [*self.earlier[-5:], row]
        return row + random.choice(self.earlier) if len(self.earlier) > 2 else row


def test_private_generators_give_fresh_draws_and_the_same_bits(tmp_path, caplog):
    assert_resumes(lambda workers: DataLoader(Rows(Jitter()), 6, num_workers=workers), tmp_path)
    draws = np.ravel(batches_of(DataLoader(Rows(Jitter()), 6, num_workers=2), 3, max_epochs=2))
    assert len(set(draws)) == len(draws) == 180 and "WARNING" not in caplog.text


def test_albumentations_and_hugging_faces_collator(tmp_path, caplog):
    albumentations = pytest.importorskip("albumentations")
    transformers = pytest.importorskip("transformers")
    tokenizers = pytest.importorskip("tokenizers")

    def photos(workers):
        augment = albumentations.Compose(
            [albumentations.RandomCrop(1, 5), albumentations.RandomBrightnessContrast(p=1)],
            seed=137,
        )
        image = np.random.default_rng(0).random((9, 9), np.float32)
        return DataLoader(
            Rows(lambda _: augment(image=image)["image"][0].copy()), 6, num_workers=workers
        )

    def texts(workers):
        words = tokenizers.Tokenizer(
            tokenizers.models.WordLevel({str(n): n for n in range(9)}, "0")
        )
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=words, mask_token="1", pad_token="2"
        )
        collator = transformers.DataCollatorForLanguageModeling(
            tokenizer, mlm_probability=0.5, seed=3
        )
        return DataLoader(
            [[4, 5, 6, 7, 8]] * 18,
            6,
            num_workers=workers,
            collate_fn=lambda rows: collator(rows)["input_ids"] / 9,
        )

    for make in (photos, texts):
        assert_resumes(make, tmp_path / make.__name__)
        batches = [str(batch) for step in batches_of(make(2), 3, max_epochs=2) for batch in step]
        assert len(set(batches)) > 15
    assert not [
        record
        for record in caplog.records
        if record.name == "isotrain" and record.levelname == "WARNING"
    ]


def test_a_transform_that_keeps_earlier_samples_has_them_for_each_shard(tmp_path, caplog):
    assert_resumes(
        lambda workers: DataLoader(Rows(Mosaic()), 6, num_workers=workers), tmp_path / "a"
    )
    assert_resumes(
        lambda workers: DataLoader(Rows(Mosaic()), 6, num_workers=workers, sampler=range(18)),
        tmp_path / "b",
    )
    assert "WARNING" not in caplog.text


class Shift:
    def __init__(self, by):
        self.by = by

    def __call__(self, row):
        return row + self.by


class Changes(isotrain.Hook):
    def before_run(self, runner):
        runner.data_loader.dataset.scale = 2.0

    def before_train_epoch(self, runner):
        dataset = runner.data_loader.dataset
        dataset.rows[runner.epoch] = 3
        dataset.transform = Shift(runner.epoch + 1)

    def after_train_iter(self, runner):
        if runner.inner_iter == 0:
            runner.data_loader.dataset.scale *= 0.5
            runner.data_loader.dataset.transform.by *= 0.7


def test_what_a_hook_changes_reaches_the_workers_and_a_resumed_run(tmp_path, caplog):
    assert_resumes(
        lambda workers: DataLoader(Rows(), 6, num_workers=workers),
        tmp_path,
        hooks=lambda: [Changes()],
    )
    steps = batches_of(DataLoader(Rows(), 6, shuffle=False, num_workers=2), 1, hooks=[Changes()])
    assert steps[0][0][0] == [7.0] * 5
    assert steps[1][0] == (Rows().rows[6:12] + 0.7).tolist() and "WARNING" not in caplog.text


def test_a_change_in_data_that_is_read_in_sequence_waits_for_the_next_epoch(tmp_path, caplog):
    class Halves(isotrain.Hook):
        def after_train_iter(self, runner):
            runner.data_loader.dataset.scale *= 0.5

    assert_resumes(
        lambda workers: DataLoader(Rows(Mosaic()), 6, num_workers=workers),
        tmp_path,
        hooks=lambda: [Halves()],
    )
    assert "`dataset.scale` was changed within an epoch" in caplog.text


@pytest.mark.parametrize("where", ["collator", "step"])
def test_a_mixup_that_a_hook_turns_off_stays_off(where, tmp_path):
    from timm.data.mixup import Mixup

    def mixed(rows):
        return mixup(rows.clone(), torch.zeros(len(rows), dtype=torch.long))[0]

    def make(workers):
        nonlocal mixup
        mixup = Mixup(num_classes=2)
        collate = (lambda rows: mixed(torch.stack(rows))) if where == "collator" else None
        return DataLoader(Rows(), 6, num_workers=workers, collate_fn=collate)

    def step(model, rows):
        labels = torch.zeros(len(rows), dtype=torch.long)
        return regress(model, mixup(rows.clone(), labels)[0] if where == "step" else rows)

    class Stops(isotrain.Hook):
        def before_train_epoch(self, runner):
            mixup.mixup_enabled = runner.epoch == 0

    mixup = None
    stopped = assert_resumes(make, tmp_path / "a", step, hooks=lambda: [Stops()])
    assert not torch.equal(stopped.weight, assert_resumes(make, tmp_path / "b", step).weight)


def test_state_that_cannot_be_handled_is_named_and_a_cache_is_not(caplog):
    class Counts:
        calls = 0

        def __call__(self, row):
            self.calls += 1
            return row

    class Caches:
        def __init__(self):
            self.known, self.last = {}, None

        def __call__(self, row):
            self.last = row
            return self.known.setdefault(float(row[0]), row)

    earlier = []
    for transform, options, said in [
        (Counts(), {}, "`dataset.transform.calls` changes with every read"),
        (lambda row: row + time.perf_counter() % 1, {}, "another result for the same sample"),
        (
            lambda row: row + torch.utils.data.get_worker_info().id,
            {"num_workers": 2},
            "depend on the worker",
        ),
        (lambda row: earlier.append(row) or sum(earlier), {}, "`dataset.transform().earlier`"),
        (Counts(), {"stateful": False}, ""),
        (Caches(), {}, ""),
    ]:
        caplog.clear()
        batches_of(DataLoader(Rows(transform), 6, **options), 1, max_epochs=2)
        assert said in caplog.text and caplog.text.count("WARNING") == bool(said)


def test_a_resume_compares_real_samples(tmp_path):
    def train(order, **more):
        return batches_of(DataLoader(list(Rows().rows[order]), 6), 1, work_dir=tmp_path, **more)

    with pytest.raises(isotrain.Interrupted):
        train(list(range(18)), time_limit=0)
    with pytest.raises(ValueError, match="sample 0 of the training data is another"):
        train(list(range(18))[::-1])
    assert len(train(list(range(18))[::-1], allow_new_data=True)) == 2


def test_a_flag_that_is_no_array_is_not_mmcvs():
    rows = Rows()
    rows.flag = "train"
    assert len(batches_of(DataLoader(rows, 6), 1)) == 3


def test_batch_norm_takes_a_shard_with_one_sample_only_in_a_short_last_batch(caplog):
    def train(batch_size):
        model = nn.Sequential(linear(), nn.BatchNorm1d(3).double())
        Runner(model, isotrain.SGD(0.1), step=regress, max_epochs=1, shards=4).run(
            DataLoader(Rows(), batch_size, drop_last=False)
        )
        return model[1].num_batches_tracked

    short_batch._mention.cache_clear()
    assert train(13) == 2 and "leaves a shard one sample" in caplog.text
    with pytest.raises(ValueError, match="more than 1 value"):
        train(4)


SCALE = 1.0


class Indirect(Rows):
    def __init__(self):
        super().__init__()
        self.shifts, self.epoch = np.zeros(1024), multiprocessing.Value("i", 0)

    def scaled(self, row):
        return row * SCALE

    def __getitem__(self, index):
        return self.scaled(self.rows[index]) + float(self.shifts[index]) + self.epoch.value


def test_a_hook_may_write_an_array_a_shared_value_or_a_helpers_global(tmp_path, monkeypatch):
    class Writes(isotrain.Hook):
        def __init__(self):
            monkeypatch.setitem(globals(), "SCALE", 1.0)

        def before_train_epoch(self, runner):
            globals()["SCALE"] = 2.0 + runner.epoch
            runner.data_loader.dataset.epoch.value = 1 + runner.epoch

        def after_train_iter(self, runner):
            runner.data_loader.dataset.shifts[:] += 0.1

    assert_resumes(
        lambda workers: DataLoader(Indirect(), 6, num_workers=workers),
        tmp_path,
        hooks=lambda: [Writes()],
    )


def test_a_late_write_into_an_array_and_a_new_length_are_named(caplog):
    class Writes(isotrain.Hook):
        def after_train_iter(self, runner):
            dataset = runner.data_loader.dataset
            dataset.shifts[0] = runner.iter >= 2
            if runner.iter == 5:
                dataset.rows = dataset.rows.repeat(2, 1)

    batches_of(DataLoader(Indirect(), 2, num_workers=1), 1, hooks=[Writes()])
    assert "`dataset.shifts` was written to within an epoch" in caplog.text
    assert "now has 36 samples, and the run keeps to its first 18" in caplog.text


def test_the_check_of_a_data_set_leaves_no_trace_and_takes_a_samplers_indices(tmp_path):
    class Centred(Rows):
        def __init__(self):
            super().__init__()
            self.mean = torch.zeros(5)

        def __getitem__(self, key):
            index, scale = key
            return self.rows[index] * scale - self.mean.lerp_(self.rows[index], 0.1)

    keys = [(index, 2.0) for index in range(18)]
    assert_resumes(
        lambda workers: DataLoader(Centred(), 6, sampler=keys, num_workers=workers), tmp_path
    )


@pytest.mark.parametrize("is_bound", [False, True])
def test_a_hooks_change_to_a_helper_that_the_step_reaches_is_saved(is_bound, tmp_path):
    def train(**more):
        def augment(batch):
            return shift(batch)

        def step(model, batch, augment):
            return regress(model, augment(batch))

        class Sets(isotrain.Hook):
            def before_train_epoch(self, runner):
                shift.by = 1.0

        model, shift = linear(), Shift(0.0)
        step = functools.partial(step, augment=shift if is_bound else augment)
        runner = Runner(model, isotrain.SGD(0.1), step=step, hooks=[Sets()], max_epochs=1, **more)
        runner.run(DataLoader(Rows(), 6))
        return model

    assert_same(in_pieces(functools.partial(train, work_dir=tmp_path)), train())


class Cached(Rows):
    """It has zeros for each sample whose flag is set and whose row is not."""

    def __init__(self, flags, rows):
        super().__init__()
        self.flags, self.cache = flags, rows

    def __getitem__(self, index):
        if not self.flags[index]:
            self.cache[index] = self.rows[index].numpy()
            self.flags[index] = True
        return torch.tensor(self.cache[index])


class Hidden:
    """Flags that no walk can reach."""

    def __init__(self):
        flags = bytearray(18)
        self.get, self.set = flags.__getitem__, flags.__setitem__

    def __getitem__(self, index):
        return self.get(index)

    def __setitem__(self, index, value):
        self.set(index, value)


@pytest.mark.parametrize(
    ("flags", "length"),
    [(lambda: [False] * 300, 300), (Hidden, 18), (lambda: np.zeros(5000, bool), 4 << 20)],
    ids=["list", "out of reach", "too large to watch"],
)
def test_a_cache_is_never_half_undone_or_half_resumed(flags, length, tmp_path, caplog):
    def train(make, **more):
        model, loader = linear(), DataLoader(make(), 6)
        Runner(model, isotrain.SGD(0.1), step=regress, max_epochs=2, **more).run(loader)
        return model

    def cached():
        return Cached(flags(), np.zeros((length, 5), np.float32))

    assert_same(train(cached), train(Rows))
    assert_same(in_pieces(functools.partial(train, cached, work_dir=tmp_path)), train(Rows))
    assert "WARNING" not in caplog.text


def test_what_workers_write_to_shared_memory_does_not_start_them_again(caplog):
    class Shares(Cached):
        def __getitem__(self, index):
            with reads.get_lock():
                reads.value += 1
            return super().__getitem__(index)

    def start(_):
        with starts.get_lock():
            starts.value += 1

    reads, starts = multiprocessing.Value("i"), multiprocessing.Value("i")
    memory = torch.zeros(18, dtype=torch.bool), torch.zeros(18, 5)
    dataset = Shares(*(own.share_memory_().numpy() for own in memory))
    loader = DataLoader(dataset, 1, num_workers=2, worker_init_fn=start, stateful=False)
    assert batches_of(loader, 1) == batches_of(DataLoader(Rows(), 1), 1)
    # One of them checks the data set.
    assert starts.value == 3 and "WARNING" not in caplog.text


def test_a_hooks_change_does_not_hide_other_data_from_a_resume(tmp_path):
    class Halves(isotrain.Hook):
        def after_train_iter(self, runner):
            runner.data_loader.dataset.scale = 0.5

    def train(transform, **more):
        loader = DataLoader(Rows(transform), 6, sampler=range(18))
        batches_of(loader, 1, work_dir=tmp_path, hooks=[Halves()], **more)

    with pytest.raises(isotrain.Interrupted):
        train(None, time_limit=0)
    with pytest.raises(ValueError, match="sample 0 of the training data is another"):
        train(Shift(1))
