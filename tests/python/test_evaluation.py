"""Validation, prediction, the moving average and the best weights."""

import dataclasses
import os
import signal

import isotrain
import numpy as np
import pytest
import torch
from helpers import Small, assert_same, in_order, in_pieces, linear, log, points, regress, weights
from isotrain import DataLoader, DataParallel, Runner
from safetensors.torch import load_file
from torch import nn

ROWS = list(points(24).tensors[0])


@dataclasses.dataclass
class Note:
    samples: int


def test_a_val_step_gives_outputs_of_any_type_for_each_named_set(tmp_path):
    def val_step(model, batch):
        assert not model.training
        own = {
            "rows": batch,
            "texts": [isotrain.step_info().val_set] * len(batch),
            "pair": (np.ones(len(batch)), Note(len(batch))),
        }
        return {"loss": regress(model, batch), "outputs": own}

    def metric(outputs):
        count, (ones, notes) = len(outputs["rows"]), outputs["pair"]
        assert torch.equal(outputs["rows"], torch.stack(ROWS[:count]))
        assert ones.sum() == sum(note.samples for note in notes) == count
        return {"letters": len("".join(outputs["texts"]))}

    runner = Runner(
        linear(),
        isotrain.SGD(0.1),
        step=regress,
        val_step=val_step,
        metrics=[metric],
        keep_best="few/loss",
        max_epochs=2,
        shards=3,
        work_dir=tmp_path,
    )
    finished = runner.run(
        [DataLoader(ROWS, 6), {"few": DataLoader(ROWS[:5], 4), "many": DataLoader(ROWS, 7)}]
    )
    values = finished.validation
    assert (values["few/letters"], values["many/letters"]) == (15, 96)
    assert values["many/loss"] == pytest.approx(regress(runner.model, torch.stack(ROWS)).item())
    assert finished.best_score == log(tmp_path, "val")[-1]["few/loss"] == values["few/loss"]


def test_torchmetrics_objects_give_what_they_do_on_all_samples():
    metrics = pytest.importorskip("torchmetrics")

    def evaluate(given, outputs=lambda logits, labels: (logits, labels)):
        net = DataParallel(
            model, 3, val_step=lambda model, batch: {"outputs": outputs(model(batch[0]), batch[1])}
        )
        return net.evaluate(DataLoader(points(29), 8), metrics=given)

    model, (x, y) = Small().eval(), points(29).tensors
    f1, auroc = (
        metrics.F1Score("multiclass", num_classes=3, average=None),
        metrics.AUROC("multiclass", num_classes=3),
    )
    # torchmetrics would guess for each batch whether it has logits.
    model = nn.Sequential(model, nn.Softmax(1))
    by_class, area = f1(model(x), y).tolist(), auroc(model(x), y).item()
    assert evaluate([auroc]) == {"multiclass_auroc": pytest.approx(area)}
    assert evaluate({"f1": f1}) == {f"f1_{at}": by_class[at] for at in range(3)}
    both = metrics.MetricCollection({"area": auroc, "f1": f1})
    assert evaluate(both, lambda *pair: {"preds": pair[0], "target": pair[1]}).keys() == {
        "area",
        "f1_0",
        "f1_1",
        "f1_2",
    }
    with pytest.raises(ValueError, match="takes preds, target, and the outputs are logits"):
        evaluate([auroc], lambda logits, _: {"logits": logits})


def test_predict_gives_each_samples_output_once_and_in_order():
    model, (x, y) = Small(0.5), points(29).tensors
    runner = Runner(model, isotrain.SGD(0.1), max_iters=1, shards=4)
    rows = runner.predict(DataLoader(points(29), 9))
    assert [row["labels"] for row in rows] == y.tolist() and model.training
    torch.testing.assert_close(torch.stack([row["logits"] for row in rows]), model.eval()(x))
    assert runner.predict(
        DataLoader(range(5), 2), lambda _, batch: (batch, list(map(str, batch.tolist())))
    ) == [(n, str(n)) for n in range(5)]
    with pytest.raises(ValueError, match=r"each of a batch's 3 samples.*\['mean'\] is a Tensor"):
        runner.predict(in_order(), lambda _, batch: {"mean": batch[0].mean()})


def test_the_average_is_validated_and_kept_as_best_without_changing_training(tmp_path):
    def train(name, validate=True, **more):
        model = Small(0.2)
        hooks = [isotrain.Ema(0.8, validate=validate)]
        runner = Runner(
            model,
            isotrain.SGD(0.1),
            max_epochs=2,
            shards=2,
            hooks=hooks,
            keep_best="loss",
            work_dir=tmp_path / name,
            **more,
        )
        return runner.run([in_order(), in_order()])

    finished, plain = train("whole"), train("plain", validate=False)
    in_pieces(lambda **more: train("parts", **more))
    assert weights(tmp_path / "whole") == weights(tmp_path / "plain") == weights(tmp_path / "parts")
    files = {
        (tmp_path / name / f"model-{kind}.safetensors").read_bytes()
        for name in ["whole", "parts"]
        for kind in ["best", "ema"]
    }
    assert len(files) == 1 and finished.best_score != plain.best_score
    model = Small(0.2)
    model.load_state_dict(load_file(tmp_path / "whole/model-best.safetensors"))
    assert DataParallel(model, 2).evaluate(in_order())["loss"] == finished.best_score


def test_the_average_is_taken_in_f32_and_leaves_constants_alone(tmp_path):
    model = nn.Linear(1, 1).bfloat16()
    nn.init.ones_(model.weight), model.bias.requires_grad_(False)
    model.register_buffer("mask", torch.tensor([0, -torch.inf]))
    Runner(
        model,
        isotrain.SGD(0.5),
        step=lambda model, _: (model.weight.float() - 1.5).square().sum(),
        max_iters=100,
        hooks=[isotrain.Ema(0.999)],
        work_dir=tmp_path,
    ).run(DataLoader(range(100), 1))
    average = load_file(tmp_path / "model-ema.safetensors")
    assert average["weight"] == torch.tensor(1.5 - 0.5 * 0.999**100).bfloat16() != 1
    assert torch.equal(average["mask"], model.mask) and torch.equal(average["bias"], model.bias)
    (saved,) = tmp_path.glob("checkpoints/*/ema.safetensors")
    assert "bias" not in load_file(saved)


class Negates(isotrain.Hook):
    def __init__(self, signals_at=None):
        self.signals_at = signals_at

    def before_val_epoch(self, runner):
        runner.model.weight.data.neg_()

    after_val_epoch = before_val_epoch

    def after_val_iter(self, runner):
        if runner.iter == self.signals_at:
            os.kill(os.getpid(), signal.SIGTERM)


def test_weights_that_a_hook_swaps_in_are_the_best_files_and_never_the_runs(tmp_path):
    def train(folder, signals_at=None):
        model = linear()
        runner = Runner(
            model,
            isotrain.SGD(0.1),
            step=regress,
            max_epochs=3,
            hooks=[Negates(signals_at)],
            keep_best="loss",
            checkpoint_every=100,
            work_dir=folder,
        )
        return model, runner.run([DataLoader(ROWS, 6)] * 2)

    whole, finished = train(tmp_path / "whole")
    with pytest.raises(isotrain.Interrupted):
        train(tmp_path / "parts", signals_at=12)
    assert weights(tmp_path / "parts") == weights(tmp_path / "whole")
    assert_same(train(tmp_path / "parts")[0], whole)
    for folder in tmp_path.iterdir():
        whole.load_state_dict(load_file(folder / "model-best.safetensors"))
        assert regress(whole, torch.stack(ROWS)).item() == pytest.approx(finished.best_score, 1e-12)


def test_a_validation_without_the_watched_value_is_passed_over(caplog):
    model = Small()
    sgd = torch.optim.SGD(model.parameters(), 0.1)
    plateau = isotrain.TorchScheduler(
        torch.optim.lr_scheduler.ReduceLROnPlateau(sgd, "max"), metric="mAP"
    )
    runner = Runner(
        model,
        sgd,
        max_epochs=3,
        keep_best="mAP",
        scheduler=plateau,
        hooks=[isotrain.EarlyStopping("mAP", 1)],
        metrics=[lambda _: {"mAP": runner.epoch} if runner.epoch > 1 else {}],
    )
    assert runner.run([in_order(), in_order()]).best_score == 3
    assert caplog.text.count("after step 4, validation has no `mAP`") == 3
