"""`isotrain.mmengine.Runner` in one process, with mmengine's own runner as the oracle."""

import json
import shutil

import isotrain
import pytest
import torch
from helpers import FIXTURES, in_pieces, log, weights
from mmengine_helpers import BEST, as_upstream_expects, train  # noqa: F401

# isort: split
import mmengine
import toy_parts
from isotrain.mmengine import Runner
from mmengine.hooks import Hook
from toy_parts import config

EMA = {"type": "EMAHook", "momentum": 0.2, "update_buffers": True}
both_loops = pytest.mark.parametrize("by_epoch", [True, False])


def train_upstream(work_dir, by_epoch=True, **changes):
    runner = mmengine.runner.Runner.from_cfg(config(work_dir, by_epoch, **changes))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
        runner.train()
    return runner


def pth(path):
    return torch.load(path, weights_only=False)


def scalars(folder):
    (file,) = folder.glob("*/vis_data/scalars.json")
    lines = map(json.loads, file.read_text().splitlines())
    return [{key: own for key, own in line.items() if "time" not in key} for line in lines]


def assert_close(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=1e-6)


@both_loops
def test_hooks_get_upstreams_points_arguments_and_counts(by_epoch, tmp_path):
    def record(runner):
        calls = []

        def note(point):
            def method(self, runner, batch_idx=None, **arguments):
                kinds = {name: type(own).__name__[-4:].lower() for name, own in arguments.items()}
                position = runner.epoch, runner.iter, runner.max_iters, len(runner.train_dataloader)
                calls.append((point, batch_idx, kinds, position))

            return method

        runner.register_hook(type("Recorder", (Hook,), {own: note(own) for own in Hook.stages})())
        runner.train()
        return calls

    more = {"train_cfg.dynamic_intervals": [(5, 1)], "train_cfg.val_begin": 2}
    theirs = record(mmengine.runner.Runner.from_cfg(config(tmp_path / "theirs", by_epoch, **more)))
    assert record(Runner.from_cfg(config(tmp_path / "ours", by_epoch, **more))) == theirs


@both_loops
@pytest.mark.parametrize("counts", [1, 2])
def test_one_shard_gives_upstreams_weights_log_and_files(by_epoch, counts, tmp_path):
    changes = BEST | {"custom_hooks": [EMA], "optim_wrapper.accumulative_counts": counts}
    theirs = train_upstream(tmp_path / "theirs", by_epoch, **changes)
    ours = train(tmp_path / "ours", by_epoch, shards=1, **changes)
    assert_close(ours.model.state_dict(), theirs.model.state_dict())
    assert_close(scalars(tmp_path / "ours"), scalars(tmp_path / "theirs"))
    names = sorted(path.name for path in (tmp_path / "theirs").glob("*.pth"))
    assert sorted(path.name for path in (tmp_path / "ours").glob("*.pth")) == names
    for name in names:
        own, expected = pth(tmp_path / "ours" / name), pth(tmp_path / "theirs" / name)
        assert own.keys() == expected.keys() and own["meta"].keys() == expected["meta"].keys()
        for part in ("state_dict", "ema_state_dict"):
            assert_close(own[part], expected[part])


@both_loops
def test_a_resume_after_every_step_gives_the_same_bytes_log_and_best_file(
    by_epoch, tmp_path, caplog
):
    changes = BEST | {
        "model.dropout": 0.2,
        "custom_hooks": [
            {"type": "Restless"},
            {"type": "SyncBuffersHook"},
            EMA,
            {"type": "OnEachBatch"},
        ],
        "optim_wrapper.accumulative_counts": 2,
        "default_hooks.checkpoint.max_keep_ckpts": 1,
    }
    whole, pieces = tmp_path / "whole", tmp_path / "pieces"
    train(whole, by_epoch, **changes)
    in_pieces(lambda **more: train(pieces, by_epoch, **changes, **more))
    assert weights(pieces) == weights(whole) and scalars(pieces) == scalars(whole)
    names = sorted(path.name for path in whole.glob("*.pth"))
    assert len(names) == 2 and sorted(path.name for path in pieces.glob("*.pth")) == names
    for name in names:
        torch.testing.assert_close(
            *(pth(own / name)["state_dict"] for own in (whole, pieces)), rtol=0, atol=0
        )
    assert {line["toy/samples"] for line in log(whole, "val")} == {11}
    assert not [
        own.message
        for own in caplog.records
        if (own.name, own.levelname) == ("isotrain", "WARNING")
    ]


def test_a_plateau_and_early_stopping_steer_a_resumed_run_as_an_unbroken_one(tmp_path):
    watched = {"monitor": "toy/acc", "rule": "greater", "patience": 1}
    changes = {
        "train_cfg.max_epochs": 30,
        "param_scheduler": [{"type": "ReduceOnPlateauLR", **watched, "patience": 0}],
        "custom_hooks": [{"type": "EarlyStoppingHook", **watched, "patience": 3}],
    }
    whole = train(tmp_path / "whole", **changes)
    assert 3 < whole.epoch < 30 and scalars(tmp_path / "whole")[-2]["lr"] < 0.02
    in_pieces(lambda **more: train(tmp_path / "pieces", **changes, **more))
    assert weights(tmp_path / "pieces") == weights(tmp_path / "whole")


def test_a_hook_that_makes_what_cannot_be_saved_begins_its_epoch_again(tmp_path):
    class Counting(Hook):
        def before_train_epoch(self, runner):
            self.steps = (step for step in range(100))
            runner.optim_wrapper.optimizer.param_groups[0]["lr"] *= 0.5

        def after_train_iter(self, runner, **_):
            next(self.steps)

    def start(folder, **engine):
        runner = Runner.from_cfg(config(folder, isotrain={"shards": 2, **engine}))
        runner.register_hook(Counting())
        runner.train()

    start(tmp_path / "whole")
    in_pieces(lambda **more: start(tmp_path / "pieces", **more))
    assert weights(tmp_path / "pieces") == weights(tmp_path / "whole")


def test_a_validation_before_training_is_not_repeated_by_a_resume(tmp_path):
    class ValidatesFirst(Hook):
        def before_train(self, runner):
            runner.val_loop.run()

    def start(**engine):
        runner = Runner.from_cfg(config(tmp_path, isotrain={"shards": 2, **engine}))
        runner.register_hook(ValidatesFirst())
        runner.train()

    in_pieces(start)
    assert [line["step"] for line in scalars(tmp_path) if "toy/acc" in line] == [0, 1, 2, 3]


@both_loops
def test_each_runner_goes_on_from_the_others_checkpoint(by_epoch, tmp_path):
    changes = BEST | {"custom_hooks": [EMA]}
    middle, last = ("epoch_2.pth", "epoch_3.pth") if by_epoch else ("iter_4.pth", "iter_7.pth")
    train_upstream(tmp_path / "theirs", by_epoch, **changes)
    expected, files = pth(tmp_path / "theirs" / last), sorted((tmp_path / "theirs").iterdir())

    resumed = changes | {"resume": True, "load_from": str(tmp_path / "theirs" / middle)}
    in_pieces(lambda **more: train(tmp_path / "ours", by_epoch, 1, **resumed, **more))
    for part in ("state_dict", "ema_state_dict"):
        assert_close(pth(tmp_path / "ours" / last)[part], expected[part])
    assert sorted((tmp_path / "theirs").iterdir()) == files

    train(tmp_path / "whole", by_epoch, 1, **changes)
    resumed["load_from"] = str(tmp_path / "whole" / middle)
    train_upstream(tmp_path / "back", by_epoch, **resumed)
    assert_close(pth(tmp_path / "back" / last)["state_dict"], expected["state_dict"])


def test_upstreams_folder_is_resumed_or_refused_and_never_overwritten(tmp_path):
    train_upstream(tmp_path, **{"train_cfg.max_epochs": 2})
    with pytest.raises(ValueError, match="checkpoints of another run, up to epoch_2.pth"):
        train(tmp_path)
    assert train(tmp_path, resume=True).epoch == 3
    assert [line["step"] for line in log(tmp_path, "train")] == [7, 8, 9]


def test_a_longer_run_goes_on_and_another_job_is_refused_by_its_key(tmp_path):
    train(tmp_path / "whole", **{"train_cfg.max_epochs": 4})
    train(tmp_path / "run", resume=True)
    train(tmp_path / "run", **{"train_cfg.max_epochs": 4, "train_dataloader.num_workers": 1})
    assert weights(tmp_path / "run") == weights(tmp_path / "whole")

    (dumped,) = (tmp_path / "run").glob("*.py")
    text = dumped.read_text()
    for key, value, message in [
        ("param_scheduler.1.gamma", 0.5, "param_scheduler.1.gamma"),
        ("model.dropout", 0.5, "model.dropout"),
        ("train_dataloader.dataset.noise", 1.0, "sample 0"),
        ("load_from", str(tmp_path / "whole/epoch_2.pth"), "did not begin with"),
    ]:
        with pytest.raises((ValueError, isotrain.Error), match=message):
            train(tmp_path / "run", **{"train_cfg.max_epochs": 5, key: value})
    assert dumped.read_text() == text


def test_a_schedule_that_follows_the_runs_length_is_named_when_that_changes(tmp_path, caplog):
    for epochs in (1, 2):
        cosine = [{"type": "CosineAnnealingLR"}]
        train(tmp_path, param_scheduler=cosine, **{"train_cfg.max_epochs": epochs})
    assert "CosineAnnealingLR now ends at 2, and not at 1" in caplog.text


def test_a_copied_run_leaves_the_originals_best_file_alone(tmp_path):
    changes = {"default_hooks.checkpoint.save_best": "toy/acc", "optim_wrapper.optimizer.lr": 0.03}
    train(tmp_path / "first", **changes, **{"train_cfg.max_epochs": 1})
    shutil.copytree(tmp_path / "first", tmp_path / "copy")
    train(tmp_path / "copy", **changes, **{"train_cfg.max_epochs": 6})
    assert (tmp_path / "first/best_toy_acc_epoch_1.pth").exists()
    (best,) = (tmp_path / "copy").glob("best_*")
    assert best.name != "best_toy_acc_epoch_1.pth"


def test_a_gan_runs_its_own_step_on_each_shard_and_resumes(tmp_path):
    def start(folder, **engine):
        cfg = config(folder, False, isotrain={"shards": 3, **engine})
        cfg.model = {"type": "ToyGan"}
        runner = Runner.from_cfg(cfg)
        parts = runner.model.module.named_children()
        runner.optim_wrapper = {
            name: mmengine.optim.OptimWrapper(
                torch.optim.Adam(part.parameters(), 0.01),
                1 + (name == "generator"),
                {"max_norm": 1},
            )
            for name, part in parts
            if name != "data_preprocessor"
        }
        runner.train()
        return runner.optim_wrapper

    wrappers = start(tmp_path / "whole")
    steps = {
        name: next(iter(own.optimizer.state.values()))["step"] for name, own in wrappers.items()
    }
    assert steps == {"critic": 7, "generator": 3}
    in_pieces(lambda **more: start(tmp_path / "pieces", **more))
    assert weights(tmp_path / "pieces") == weights(tmp_path / "whole")


def test_amp_trains_in_half_precision_and_validates_in_full(tmp_path):
    cfg = config(
        tmp_path, **{"optim_wrapper.type": "AmpOptimWrapper", "optim_wrapper.loss_scale": 8.0}
    )
    runner, types = Runner.from_cfg(cfg), set()
    runner.model.head.register_forward_hook(
        lambda own, _, out: types.add((own.training, out.dtype))
    )
    runner.train()
    assert types == {(True, torch.bfloat16), (False, torch.float32)}


def test_the_learning_rate_is_scaled_by_the_shards_which_the_base_batch_implies(tmp_path):
    scaling = {"auto_scale_lr": {"base_batch_size": 16, "enable": True}, "param_scheduler": None}
    implied, asked = (train(tmp_path / str(own), shards=own, **scaling) for own in (None, 2))
    assert (implied.world_size, implied.optim_wrapper.get_lr()["lr"][0]) == (4, 0.1)
    assert (asked.world_size, asked.optim_wrapper.get_lr()["lr"][0]) == (2, 0.05)


@mmengine.LOOPS.register_module()
class OwnLoop(mmengine.runner.EpochBasedTrainLoop):
    def run_iter(self, idx, data_batch):
        raise NotImplementedError


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"train_cfg": {"_delete_": True, "type": "OwnLoop", "max_epochs": 1}},
            "cannot be OwnLoop",
        ),
        ({"optim_wrapper.type": "DeepSpeedOptimWrapper"}, "cannot be DeepSpeedOptimWrapper"),
        ({"model_wrapper_cfg.type": "MMFullyShardedDataParallel"}, "cannot be MMFullySharded"),
        ({"train_dataloader.sampler.type": "InfiniteSampler"}, "an epoch would never end"),
        ({"train_dataloader.dataset.count": 0}, "train_dataloader.dataset has no samples"),
        ({"train_dataloader.batch_size": 20, "train_dataloader.drop_last": True}, "has no batch"),
        ({"resume": True, "load_from": "nowhere.pth"}, "no checkpoint nowhere.pth"),
        ({"isotrain.shard": 2}, "each key of isotrain must be one of 'shards'"),
        ({"isotrain.threads": "2"}, "isotrain.threads must be an int"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(changes, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        train(tmp_path, **changes)
    assert not (tmp_path / "run.json").exists()


def test_a_validation_loop_of_the_users_own_is_run_by_upstream(tmp_path):
    @mmengine.LOOPS.register_module()
    class Twice(mmengine.runner.ValLoop):
        def run(self):
            return {"again": super().run()["toy/samples"]} | super().run()

    train(tmp_path / "usual")
    train(tmp_path / "own", **{"val_cfg.type": "Twice"})
    assert [line["again"] for line in log(tmp_path / "own", "val")] == [11] * 3
    assert weights(tmp_path / "own") == weights(tmp_path / "usual")


def test_pth_files_without_a_pointer_or_without_the_runs_checkpoints_are_kept(tmp_path):
    train(tmp_path / "run")
    (tmp_path / "copied").mkdir()
    shutil.copy(tmp_path / "run/epoch_2.pth", tmp_path / "copied")
    with pytest.raises(ValueError, match="checkpoints of another run, up to epoch_2.pth"):
        train(tmp_path / "copied")
    shutil.rmtree(tmp_path / "run/checkpoints")
    with pytest.raises(
        ValueError, match="(?s)lost its `checkpoints` folder.*--resume .*epoch_3.pth"
    ):
        train(tmp_path / "run", resume=True)


def test_the_seed_decides_the_augmentation(tmp_path):
    class FirstBatch(Hook):
        runs_on_each_shard = False

        def before_train_iter(self, runner, batch_idx, data_batch=None):
            batches.setdefault(runner.work_dir, data_batch["inputs"].tolist())

    batches = {}
    data = {"train_dataloader.dataset.noise": 1.0, "train_dataloader.sampler.shuffle": False}
    for name, seed in [("first", 1), ("again", 1), ("other", 2)]:
        cfg = config(tmp_path / name, **data, **{"randomness.seed": seed})
        runner = Runner.from_cfg(cfg)
        runner.register_hook(FirstBatch())
        runner.train()
    first, again, other = batches.values()
    assert first == again != other


def test_a_stored_run_resumes(tmp_path, caplog):
    """The fixture was stopped after its fourth step. Never change it: add one."""
    old, new = tmp_path / "old", tmp_path / "new"
    shutil.copytree(FIXTURES / "config-run-2.0", old)
    hooks = [{"type": "Restless"}, EMA, {"type": "OnEachBatch"}]
    with caplog.at_level("INFO", "isotrain"):
        train(old, custom_hooks=hooks, **BEST)
    assert "from step 4" in caplog.text
    train(new, custom_hooks=hooks, **BEST)
    assert [line["step"] for line in scalars(old)] == [line["step"] for line in scalars(new)]
    for part in ["state_dict", "ema_state_dict"]:
        assert_close(pth(old / "epoch_3.pth")[part], pth(new / "epoch_3.pth")[part])


@pytest.mark.slow
def test_a_compiled_model_has_each_shards_attributes(tmp_path):
    """The model asserts that the rank which it has kept is the running shard's."""
    train(tmp_path / "plain")
    train(tmp_path / "compiled", compile={"backend": "eager"})
    assert weights(tmp_path / "compiled") == weights(tmp_path / "plain")
    with pytest.raises(ValueError, match="compile.backend"):
        train(tmp_path / "compiled")


@mmengine.MODELS.register_module()
class Remembers(toy_parts.Toy):
    def __init__(self):
        super().__init__()
        self.register_buffer("last", torch.zeros(5))

    def forward(self, inputs, labels, place, mode="tensor"):
        shifted = inputs + self.last
        self.last.copy_(inputs[0])
        return super().forward(shifted, labels, place, mode)


def test_a_wrappers_config_broadcasts_buffers_unless_it_says_otherwise(tmp_path):
    wrappers = {"none": None, "off": {"broadcast_buffers": False}, "on": {"static_graph": False}}
    for name, wrapper in wrappers.items():
        train(tmp_path / name, model_wrapper_cfg=wrapper, **{"model.type": "Remembers"})
    assert weights(tmp_path / "none") == weights(tmp_path / "off") != weights(tmp_path / "on")


def test_what_a_resumed_file_lacks_is_named(tmp_path, caplog):
    train_upstream(tmp_path / "theirs", **{"default_hooks.checkpoint.save_optimizer": False})
    train(tmp_path / "ours", resume=True, load_from=str(tmp_path / "theirs/epoch_2.pth"))
    assert "epoch_2.pth has no optimizer, which will start as in a new run" in caplog.text
    assert "took 18 iterations for its epochs, where this job takes 6" in caplog.text


def test_what_a_shard_assigns_in_a_hook_or_in_validation_stays_its_own(tmp_path):
    seen = []

    class Marking(Hook):
        runs_on_each_shard = True

        def before_train_epoch(self, runner):
            runner.model.module.mark = 10 * runner.epoch + runner.rank

        def before_train_iter(self, runner, batch_idx, data_batch=None):
            model = runner.model.module
            seen.append((runner.epoch, runner.rank, model.mark, getattr(model, "scored", None)))

    def note_scoring(*_):
        if not toy.training:
            toy.scored = 10 * runner.epoch + mmengine.dist.get_rank()

    runner = Runner.from_cfg(config(tmp_path, **{"isotrain.shards": 2}))
    toy = runner.model.module
    toy.body.register_forward_pre_hook(note_scoring)
    runner.register_hook(Marking())
    runner.train()
    marks = [(epoch, rank, 10 * epoch + rank) for epoch in range(3) for rank in range(2)]
    assert set(seen) == {(*own, own[2] if own[0] else None) for own in marks}
