"""Repeats with torch.optim the runs of `crates/isotrain/tests/library/optim.rs`, and compares them.

optimizers.py FOLDER. It holds data.safetensors, a run's folder for each case, and schedules.json.
"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn, optim
from torch.optim import lr_scheduler as schedulers

folder = Path(sys.argv[1])
data = load_file(folder / "data.safetensors")
torch.set_num_threads(1)


def grouped(model):
    def group(name, parameter):
        lr_mult, decay_mult = {"0.bias": (3, 1), "0.weight": (0.5, 2)}.get(name, (1, 1))
        decay = 0.1 * decay_mult if parameter.dim() > 1 else 0
        return {"params": [parameter], "lr": 0.01 * lr_mult, "weight_decay": decay}

    return [group(*named) for named in model.named_parameters()]


def check(case, make_optimizer, clip=False, loss=None, cycle=False, freeze=False, autocast=None):
    dtype = torch.float32 if autocast else torch.float64
    model = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 3))
    model.to(dtype).load_state_dict(load_file(folder / f"{case}.safetensors"))
    model[2].requires_grad_(not freeze)
    optimizer = make_optimizer(model)
    scheduler = cycle and schedulers.OneCycleLR(optimizer, 0.01, 20)
    average = optim.swa_utils.AveragedModel(
        model, multi_avg_fn=optim.swa_utils.get_ema_multi_avg_fn(0.9)
    )
    average.update_parameters(model)
    scaler = torch.amp.GradScaler("cpu", enabled=autocast == torch.float16)
    for step in range(20):
        x, labels = (data[key].chunk(2)[step % 2] for key in ["x", "labels"])
        optimizer.zero_grad()
        with torch.autocast("cpu", autocast, enabled=bool(autocast)):
            value = nn.functional.cross_entropy(model(x.to(dtype)), labels, **loss or {})
        scaler.scale(value).backward()
        if clip:
            nn.utils.clip_grad_value_(model.parameters(), 0.05)
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()
        average.update_parameters(model)
        if scheduler:
            scheduler.step()
    tolerance = {"rtol": 0, "atol": 1e-6 if autocast else 1e-12}
    for file, expected in [("model", model), ("model-ema", average.module)]:
        ours = load_file(folder / case / f"{file}.safetensors")
        torch.testing.assert_close(
            ours, dict(expected.state_dict()), **tolerance, msg=lambda text: f"{case}: {text}"
        )
    assert not scaler.is_enabled() or scaler.get_scale() < 65536, "no step overflowed"


weights = torch.tensor([1.0, 0.25, 3.0], dtype=torch.float64)
check("sgd", lambda model: optim.SGD(grouped(model), momentum=0.9), clip=True)
check("adam", lambda model: optim.Adam(model.parameters(), 0.01, (0.8, 0.99), 1e-6, 0.1))
check(
    "adamw",
    lambda model: optim.AdamW(grouped(model)),
    loss={"weight": weights, "label_smoothing": 0.1},
)
check(
    "cycle",
    lambda model: optim.AdamW(model.parameters(), weight_decay=0.1),
    cycle=True,
    freeze=True,
)
check("bf16", lambda model: optim.SGD(model.parameters(), 0.1), autocast=torch.bfloat16)
check("fp16", lambda model: optim.SGD(model.parameters(), 0.1), autocast=torch.float16)


def multiples(make_schedulers, scores=None):
    optimizer = optim.SGD([torch.zeros(1)], 1.0)
    chain, values = make_schedulers(optimizer), []
    for step in range(40):
        values.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        for scheduler in chain:
            scheduler.step(*([scores[step]] if scores else []))
    return values


ours = json.loads((folder / "schedules.json").read_text())
expected = {
    "constant": multiples(lambda o: []),
    "step": multiples(lambda o: [schedulers.StepLR(o, 7, 0.5)]),
    "multi_step": multiples(lambda o: [schedulers.MultiStepLR(o, [5, 30], 0.1)]),
    "exponential": multiples(lambda o: [schedulers.ExponentialLR(o, 0.9)]),
    "polynomial": multiples(lambda o: [schedulers.PolynomialLR(o, 40, 2)]),
    "cosine": multiples(lambda o: [schedulers.CosineAnnealingLR(o, 40, 0.1)]),
    "restarts": multiples(lambda o: [schedulers.CosineAnnealingWarmRestarts(o, 6, 1, 0.1)]),
    "growing": multiples(lambda o: [schedulers.CosineAnnealingWarmRestarts(o, 4, 2)]),
    "one_cycle": multiples(lambda o: [schedulers.OneCycleLR(o, 1, 40)]),
    "by_epoch": [
        value
        for value in multiples(lambda o: [schedulers.CosineAnnealingLR(o, 10)])[:10]
        for _ in range(4)
    ],
    "linear": multiples(
        lambda o: [schedulers.LinearLR(o, 0.2, 1, 10), schedulers.ExponentialLR(o, 0.9)]
    ),
    "flat": multiples(
        lambda o: [schedulers.ConstantLR(o, 0.2, 10), schedulers.ExponentialLR(o, 0.9)]
    ),
    # PyTorch has no exponential warm-up. This is mmcv's formula.
    "rising": [0.9**step * 0.2 ** max(0, 1 - step / 10) for step in range(40)],
    "plateau": multiples(
        lambda o: [schedulers.ReduceLROnPlateau(o, "max", 0.5, 2)], ours.pop("scores")
    ),
}
torch.testing.assert_close(ours, expected, rtol=1e-9, atol=1e-12)
