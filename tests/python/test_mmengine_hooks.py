"""What a user's hook may do under `isotrain.mmengine.Runner`, and what is named or refused."""

import isotrain
import pytest
from helpers import in_pieces, weights
from mmengine_helpers import BEST, as_upstream_expects, train  # noqa: F401

# isort: split
import mmengine
import toy_parts
from isotrain.mmengine import Runner
from mmengine.hooks import Hook
from toy_parts import config

WEIGHT = {"of_the_head": 1.0}


class Steering(Hook):
    """It keeps its state outside itself."""

    def before_train_epoch(self, runner):
        runner.optim_wrapper.clip_grad_kwargs["max_norm"] *= 0.3
        runner.epochs_seen = getattr(runner, "epochs_seen", 0) + 1
        WEIGHT["of_the_head"] *= 0.9

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        super().after_train_iter(runner, batch_idx, data_batch, outputs=outputs)
        runner.model.module.head.weight.data *= WEIGHT["of_the_head"] / runner.epochs_seen


class Decaying(Hook):
    def __init__(self, runs_on_each_shard):
        self.runs_on_each_shard = runs_on_each_shard

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        super().after_train_iter(runner, batch_idx, data_batch, outputs)
        runner.optim_wrapper.optimizer.param_groups[0]["lr"] *= 0.9


def train_with(hook, folder, **engine):
    runner = Runner.from_cfg(config(folder, isotrain={"shards": 3, **engine}))
    runner.register_hook(hook)
    runner.train()
    return runner


def test_what_a_hook_sets_in_the_wrapper_the_runner_or_a_global_is_resumed(tmp_path):
    def start(folder, **engine):
        WEIGHT["of_the_head"] = 1.0
        train_with(Steering(), folder, **engine)

    start(tmp_path / "whole")
    in_pieces(lambda **more: start(tmp_path / "pieces", **more))
    assert weights(tmp_path / "pieces") == weights(tmp_path / "whole")


def test_a_rate_is_changed_once_for_all_shards_or_the_hook_is_refused(tmp_path):
    rates = train_with(Decaying(None), tmp_path / "once").optim_wrapper.get_lr()
    assert rates["lr"][0] == pytest.approx(rates["base_lr"][0] * 0.9**9)
    with pytest.raises(ValueError, match="Decaying.after_train_iter runs on each shard"):
        train_with(Decaying(True), tmp_path / "each")


def test_a_hook_can_shorten_the_run_and_not_lengthen_it(tmp_path):
    class Limiting(Hook):
        def __init__(self, epochs):
            self.epochs = epochs

        def before_train_epoch(self, runner):
            runner.train_loop._max_epochs = self.epochs

    assert in_pieces(lambda **more: train_with(Limiting(2), tmp_path / "short", **more)).epoch == 2
    with pytest.raises(ValueError, match="made the run longer, from 3 to 4"):
        train_with(Limiting(4), tmp_path / "long")


def test_what_only_the_first_process_would_have_is_named(tmp_path, caplog):
    class AsMaster(Hook):
        @mmengine.dist.master_only
        def after_train_epoch(self, runner):
            runner.model.module.head.gain = runner.epoch

    @mmengine.METRICS.register_module()
    class Counting(toy_parts.Share):
        seen = 0

        def process(self, data_batch, data_samples):
            super().process(data_batch, data_samples)
            self.seen += len(data_samples)

    train_with(AsMaster(), tmp_path / "hook")
    assert "AsMaster.after_train_epoch goes by the rank, and has changed `head.gain`" in caplog.text
    train(tmp_path / "metric", **{"val_evaluator.type": "Counting"})
    assert "Counting.process changes `seen`" in caplog.text


def test_upstreams_hooks_leave_a_replaced_folder_alone(tmp_path):
    class Replaces(Hook):
        def before_val(self, runner):
            (tmp_path / "run").rename(tmp_path / "moved")
            (tmp_path / "run").mkdir()

    runner = Runner.from_cfg(config(tmp_path / "run", **BEST))
    runner.register_hook(Replaces())
    with pytest.raises(isotrain.Error, match="run was moved"):
        runner.train()
    assert not list((tmp_path / "run").iterdir())
