"""Other libraries' schedulers run on their own clocks."""

import isotrain
import pytest
import timm.scheduler
import torch
import transformers
from helpers import assert_same, in_pieces, linear, regress
from isotrain import DataLoader, Runner
from torch.optim import lr_scheduler

ROWS = list(torch.rand(16, 5, generator=torch.Generator().manual_seed(1)))


def rates_of(make, **more):
    class Notes(isotrain.Hook):
        def before_train_iter(self, runner):
            rates.extend(runner.current_lr())

    model, rates = linear(), []
    sgd = torch.optim.SGD(model.parameters(), 0.1)
    more = {"max_epochs": 3, "progress": False} | more
    Runner(model, sgd, step=regress, scheduler=make(sgd), hooks=[Notes()], **more).run(
        [DataLoader(ROWS, 4)] * 2
    )
    return rates


def mmengines(by_epoch):
    return lambda sgd: pytest.importorskip("mmengine.optim").CosineAnnealingLR(
        sgd, T_max=12, by_epoch=by_epoch
    )


def each_step(scheduler, step):
    scheduler.step()


def each_epoch(scheduler, step):
    if step % 4 == 0:
        scheduler.step()


def as_timm_trains(scheduler, step):
    scheduler.step_update(step)
    if step % 4 == 0:
        scheduler.step(step // 4)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("length", [{}, {"max_epochs": None, "max_iters": 12}])
@pytest.mark.parametrize(
    ("make", "advance"),
    [
        (lambda sgd: transformers.get_cosine_schedule_with_warmup(sgd, 3, 12), each_step),
        (lambda sgd: timm.scheduler.CosineLRScheduler(sgd, 3, warmup_t=1), as_timm_trains),
        (lambda sgd: timm.scheduler.CosineLRScheduler(sgd, 12, t_in_epochs=False), as_timm_trains),
        (mmengines(True), each_epoch),
        (mmengines(False), each_step),
    ],
)
def test_the_rates_are_those_of_the_librarys_own_loop(make, advance, length, tmp_path, caplog):
    sgd = torch.optim.SGD(linear().parameters(), 0.1)
    scheduler, expected = make(sgd), []
    for step in range(1, 13):
        expected.append(sgd.param_groups[0]["lr"])
        sgd.step(), advance(scheduler, step)
    with pytest.raises(isotrain.Interrupted):
        rates_of(make, work_dir=tmp_path, time_limit=0, **length)
    assert rates_of(make, work_dir=tmp_path, **length) == expected[1:]
    assert len(set(expected)) > 2 and "is stepped after" not in caplog.text


def test_timms_plateau_is_given_the_epoch_and_the_value():
    def make(sgd):
        plateau = timm.scheduler.PlateauLRScheduler(sgd, 0.5, patience_t=0, mode="max")
        return isotrain.TorchScheduler(plateau, metric="loss")

    assert rates_of(make)[::4] == [0.1, 0.1, 0.05]


@pytest.mark.parametrize(
    ("make", "length", "said"),
    [
        (
            lambda sgd: lr_scheduler.LambdaLR(sgd, lambda step: step / 4),
            {},
            "each epoch, although the whole first epoch",
        ),
        (
            lambda sgd: lr_scheduler.CosineAnnealingLR(sgd, 12),
            {},
            "each epoch, although it counts to 12",
        ),
        (
            lambda sgd: lr_scheduler.CosineAnnealingLR(sgd, 5),
            {"max_epochs": None, "max_iters": 21},
            "each step, although it counts only to 5",
        ),
        (lambda sgd: lr_scheduler.CosineAnnealingLR(sgd, 3), {}, ""),
        (lambda sgd: isotrain.TorchScheduler(lr_scheduler.CosineAnnealingLR(sgd, 12)), {}, ""),
    ],
)
def test_a_clock_that_looks_wrong_is_named(make, length, said, caplog):
    rates_of(make, **length)
    assert said in caplog.text and caplog.text.count("WARNING") == bool(said)


def test_a_stored_run_keeps_its_clock(tmp_path, caplog):
    def make(sgd):
        return transformers.get_linear_schedule_with_warmup(sgd, 2, 12)

    with pytest.raises(isotrain.Interrupted):
        rates_of(lambda sgd: isotrain.TorchScheduler(make(sgd)), work_dir=tmp_path, time_limit=0)
    assert rates_of(make, work_dir=tmp_path) == [0] * 3 + [0.05] * 4 + [0.1] * 4
    assert "its library does otherwise" in caplog.text


def test_a_step_with_unknown_arguments_is_refused():
    class Own(lr_scheduler.StepLR):
        def step(self, loss=None): ...

    def make(sgd):
        scheduler = Own(sgd, 1)
        scheduler.step = lambda loss: None
        return scheduler

    with pytest.raises(TypeError, match="the scheduler Own needs loss"):
        rates_of(make)


@pytest.mark.parametrize("is_torchs", [True, False])
def test_a_notebook_resumes_with_the_objects_that_it_has_trained(is_torchs, tmp_path):
    def cells(folder):
        model = linear()
        optimizer = torch.optim.SGD(model.parameters(), 0.1) if is_torchs else isotrain.SGD(0.1)
        scheduler = (
            lr_scheduler.OneCycleLR(optimizer, 0.1, 8)
            if is_torchs
            else isotrain.Scheduler("cosine")
        )

        def train(**more):
            Runner(
                model,
                optimizer,
                step=regress,
                scheduler=scheduler,
                max_iters=8,
                work_dir=folder,
                **more,
            ).run(DataLoader(ROWS, 4))
            return model

        return train

    assert_same(in_pieces(cells(tmp_path / "parts")), cells(tmp_path / "whole")())
