"""What checkpoints hold, and what a resume refuses."""

import collections
import json
import shutil

import isotrain
import pytest
import torch
from helpers import assert_same, in_pieces, linear, regress, weights
from isotrain import DataLoader, Runner
from safetensors.torch import load_file
from torch import nn

ROWS = list(torch.rand(12, 5, generator=torch.Generator().manual_seed(1)))


def train(model, optimizer=None, step=regress, **more):
    more = {"max_epochs": 2, "shards": 2, "progress": False} | more
    Runner(model, optimizer or isotrain.SGD(0.1), step=step, **more).run(
        [DataLoader(ROWS, 4, shuffle=False)] * 2
    )
    return model


class Adapted(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.base = nn.Linear(5, 40_000).double().requires_grad_(False)
        self.again, self.adapter = self.base, linear()

    def forward(self, x):
        return self.adapter(x) + self.base(x)[:, :3]


def sizes(folder, pattern):
    return [file.stat().st_size for file in sorted((folder / "checkpoints").glob(pattern))]


def test_frozen_and_tied_weights_are_stored_once_and_every_reader_finds_them(tmp_path):
    whole = train(Adapted(), work_dir=tmp_path / "whole", keep_best="loss")
    # The script builds another base each time, and gets that of the first start back.
    seeds, folder = iter(range(99)), tmp_path / "parts"
    assert_same(
        in_pieces(
            lambda **more: train(Adapted(next(seeds)), work_dir=folder, keep_best="loss", **more)
        ),
        whole,
    )
    assert max(sizes(folder, "*/weights.safetensors")) < 1000
    assert [size // 10_000 for size in sizes(folder, "frozen-*")] == [192]
    assert (
        (folder / "model-best.safetensors").read_bytes()
        == weights(folder)
        == weights(tmp_path / "whole")
    )
    torch.testing.assert_close(load_file(folder / "model.safetensors"), dict(whole.state_dict()))
    for source in [folder, folder / "checkpoints/step-00000006"]:
        isotrain.load_checkpoint(model := Adapted(7), source, strict=True)
        assert_same(model, whole)
    shutil.copytree(source, tmp_path / "alone")
    with pytest.raises(isotrain.Error, match="frozen weights in .*\n.*copy it with them"):
        isotrain.load_checkpoint(model, tmp_path / "alone")


def test_damaged_frozen_weights_are_written_again_or_else_named(tmp_path, caplog):
    with pytest.raises(isotrain.Interrupted):
        train(Adapted(), work_dir=tmp_path, time_limit=0)
    (file,) = tmp_path.glob("checkpoints/frozen-*")
    sound = file.read_bytes()
    file.write_bytes(sound[:-8] + bytes(8))
    with pytest.raises(isotrain.Error, match="does not match its checksum"):
        train(Adapted(1), work_dir=tmp_path)
    train(Adapted(), work_dir=tmp_path)
    assert "written again" in caplog.text and file.read_bytes() == sound


def test_weights_that_thaw_leave_no_file_behind(tmp_path):
    class Thaws(isotrain.Hook):
        def before_train_epoch(self, runner):
            runner.model.base.requires_grad_(runner.epoch > 0)

    whole = train(Adapted(), hooks=[Thaws()])
    assert_same(
        in_pieces(lambda **more: train(Adapted(), hooks=[Thaws()], work_dir=tmp_path, **more)),
        whole,
    )
    assert not sizes(tmp_path, "frozen-*")


class Spectral(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        torch.manual_seed(0)
        self.weight = nn.Parameter(torch.randn(5, 3, dtype=dtype))

    def forward(self, x):
        return (x.to(self.weight.dtype) @ self.weight).abs()


def with_constants():
    model, eye = linear(), torch.eye(3)
    model.mask = nn.Parameter(torch.tensor([0, -torch.inf]))
    kinds = [
        getattr(torch, name, torch.int8)
        for name in ["uint16", "complex32", "float8_e4m3fn", "float8_e5m2fnuz"]
    ]
    constants = [
        eye.to_sparse(),
        eye.to_sparse_csr(),
        eye.cdouble(),
        eye * torch.nan,
        eye.cfloat() * torch.nan,
        eye.bool(),
        torch.tensor(True),
        *map(eye.to, kinds),
    ]
    for number, constant in enumerate(constants):
        model.register_buffer(f"constant{number}", constant)
    model.register_buffer("plain", torch.rand(3, 3))
    model.register_buffer("transposed", model.plain.t())
    model.quantised = nn.Parameter(eye.to(kinds[2]), requires_grad=False)
    return model


def quantisation_aware():
    from torch.ao import quantization

    torch.manual_seed(0)
    model = nn.Sequential(quantization.QuantStub(), nn.Linear(5, 3))
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    return quantization.prepare_qat(model)


def as_text(state):
    return {
        name: (own.dtype, own.layout, str(own.to_dense().cdouble().tolist()))
        for name, own in state.items()
    }


MODELS = {
    "complex64": lambda: Spectral(torch.cfloat),
    "complex128": lambda: Spectral(torch.cdouble),
    "constants": with_constants,
    "script": lambda: torch.jit.script(linear()),
    "observers": quantisation_aware,
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", MODELS)
def test_what_plain_torch_trains_is_trained_saved_and_resumed(name, tmp_path):
    if name == "script" and not hasattr(torch.jit, "script"):
        pytest.skip("torch 2.16 has no torch.jit.script")

    def step(model, batch):
        return regress(lambda x: model(x.float() if name == "observers" else x), batch)

    make = MODELS[name]
    plain = make()
    adam = torch.optim.Adam(plain.parameters(), 0.01)
    for batch in [*torch.stack(ROWS).split(4)] * 2:
        adam.zero_grad(), step(plain, batch).backward(), adam.step()
    own = {"max_iters": 6, "max_epochs": None}
    for shards in [1] if name == "observers" else [1, 2]:
        model = train(make(), isotrain.Adam(0.01), step, shards=shards, **own)
        for trained, expected in zip(model.parameters(), plain.parameters(), strict=True):
            if trained.requires_grad:
                torch.testing.assert_close(trained, expected)
    whole = train(
        make(), isotrain.Adam(0.01), step, hooks=[isotrain.Ema(0.5)], work_dir=tmp_path / "whole"
    )
    resumed = in_pieces(
        lambda **more: train(
            make(),
            isotrain.Adam(0.01),
            step,
            hooks=[isotrain.Ema(0.5)],
            work_dir=tmp_path / "parts",
            **more,
        )
    )
    assert as_text(resumed.state_dict()) == as_text(whole.state_dict())
    loaded = isotrain.load_checkpoint(resumed, tmp_path / "whole/model.safetensors", strict=True)
    assert as_text(loaded["state_dict"]) == as_text(whole.state_dict())


def test_sparse_adam_gets_the_rows_that_any_shard_has_looked_up(tmp_path):
    def make():
        torch.manual_seed(0)
        table = nn.Embedding(30, 2, sparse=True).double()
        return table, torch.optim.SparseAdam(table.parameters(), 0.1)

    def step(table, batch):
        # A row of the last column is looked up, and has a gradient of zero.
        return table((batch * 30).long())[:, :4].square().mean()

    plain, adam = make()
    for batch in [*torch.stack(ROWS).split(4)] * 2:
        adam.zero_grad(), step(plain, batch).backward(), adam.step()
    assert_same(
        in_pieces(lambda **more: train(*make(), step, work_dir=tmp_path, **more)), plain, 1e-12
    )


class MasterCopy(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1, "kind": torch.float32, "shape": torch.tanh})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for own in group["params"]:
            state = self.state[own]
            master = state.setdefault("master", [own.to(group["kind"])])[0]
            state.setdefault("lowest", torch.tensor(torch.inf))
            assert state.setdefault("mode", "exact") == "exact"
            own.copy_(master.sub_(group["shape"](own.grad.float()), alpha=group["lr"]))


@pytest.mark.parametrize(
    ("kind", "dtype"), [(torch.optim.NAdam, torch.float64), (MasterCopy, torch.bfloat16)]
)
def test_an_optimizers_state_keeps_its_types(kind, dtype, tmp_path):
    def once(**more):
        model = linear().to(dtype)
        return train(
            model,
            kind(model.parameters()),
            lambda model, x: regress(lambda x: model(x.to(dtype)), x),
            **more,
        )

    assert_same(in_pieces(lambda **more: once(work_dir=tmp_path, **more)), once())


def test_what_no_checkpoint_can_hold_is_refused_before_the_first_step(tmp_path):
    def never(*_):
        raise AssertionError

    model = linear()
    sgd = torch.optim.SGD([{"params": model.parameters(), "rows": iter(ROWS)}], 0.1)
    with pytest.raises(TypeError, match="the optimizer's state.*rows, a list_iterator"):
        train(model, sgd, never, work_dir=tmp_path)
    deep = json.loads("[" * 126 + "]" * 126)
    with pytest.raises(ValueError, match="meta must not be nested more than 100"):
        train(model, step=never, work_dir=tmp_path, meta={"deep": deep})


Pair = collections.namedtuple("Pair", "first second")


def test_a_hooks_state_keeps_its_classes(tmp_path):
    class Keeps(isotrain.Hook):
        def state_dict(self):
            return [collections.defaultdict(int, a=1), Pair(b"x", torch.bfloat16), torch.Size([2])]

        def load_state_dict(self, state):
            loaded.append(repr(state))

    loaded = []
    in_pieces(lambda **more: train(linear(), hooks=[Keeps()], work_dir=tmp_path, **more))
    assert set(loaded) == {repr(Keeps().state_dict())}


def test_a_changed_model_is_refused(tmp_path, caplog):
    class Scales(nn.Module):
        def __init__(self, by):
            super().__init__()
            self.by = by

        def forward(self, x):
            return x * self.by

    def once(p=0.0, activation=nn.ReLU, by=1.0, **more):
        train(
            nn.Sequential(nn.Dropout(p), activation(), Scales(by), linear()),
            work_dir=tmp_path,
            **more,
        )

    once()
    with pytest.raises(ValueError, match="`0.p` was 0, and is now 0.9"):
        once(p=0.9)
    with pytest.raises(ValueError, match="`1` was ReLU, and is now Tanh"):
        once(activation=nn.Tanh)
    once(p=0)
    assert "WARNING" not in caplog.text
    once(by=2.0), once(p=0.9, allow_new_model=True)
    assert "`2.by` was 1, and is now 2" in caplog.text and "`0.p` was 0" in caplog.text


def test_the_scripts_seed_decides_the_order_and_the_draws_and_stays_with_a_run(tmp_path, caplog):
    def once(scripts, dropout=0.0, **more):
        model = nn.Sequential(nn.Dropout(dropout), linear())
        torch.manual_seed(scripts)
        runner = Runner(model, isotrain.SGD(0.1), step=regress, max_epochs=1, **more)
        runner.run(DataLoader(ROWS, 4, shuffle=not dropout))
        return model[1].weight.sum().item()

    assert once(1) == once(1) != once(2) and once(1, 0.5) != once(2, 0.5)
    assert once(0, 0.5) == once(1, 0.5, seed=0)
    with pytest.raises(isotrain.Interrupted):
        once(1, work_dir=tmp_path, time_limit=0)
    assert once(2, work_dir=tmp_path) == once(1) and "keeps its seed 1" in caplog.text


def test_a_frozen_part_in_eval_stays_so_and_a_parameter_without_a_gradient_is_named(caplog):
    def norm():
        return nn.BatchNorm1d(5).double()

    parts = {
        "frozen": norm().requires_grad_(False).eval(),
        "loaded": norm().eval(),
        "forgotten": linear(),
    }
    model = train(
        nn.ModuleDict(parts),
        step=lambda model, x: regress(lambda x: model.loaded(model.frozen(x)), x),
    )
    assert (model.frozen.num_batches_tracked, model.loaded.num_batches_tracked) == (0, 6)
    assert caplog.text.count("`forgotten.weight`, `forgotten.bias` got no gradient in 3 steps") == 1
    whole = nn.Sequential(norm().requires_grad_(False), linear()).eval()
    assert train(whole)[0].num_batches_tracked == 6
