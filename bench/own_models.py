"""Models that people bring, from Python, beside DDP with and without `torch.compile`."""

import statistics
import sys
from collections.abc import Iterator

from processes import KEEP_FREED_MEMORY, ROOT, Command, launch, run, torchrun
from results import Comparison, say

# Each one's description, and the steps of a run.
MODELS = {
    "resnet18": ("ResNet-18, 64 px, batch 32", 34),
    "resnet50": ("ResNet-50, 112 px, batch 16", 14),
    "mobilenet_v3_large": ("MobileNetV3-Large, 112 px, batch 32", 34),
    "gpt2": ("GPT-2, 4 layers of 384, 8 × 128 tokens", 14),
    "vit_tiny": ("ViT-Tiny, 112 px, batch 32", 19),
}
GPU_MODELS = {"resnet50_224": "ResNet-50", "gpt2_small": "GPT-2 small"}
MINIATURE = ["2", "--warm-up=1", "--compile=eager"]
FAST, PLAIN, EAGER, COMPILED = "fast_kernels", "isotrain", "eager DDP", "compiled DDP"


def _speed(command: Command) -> float:
    return float(run(command)[0]["samples_per_s"])


def model_sizes(layers: int) -> Iterator[str]:
    def sizes(nproc: int, *arguments: object) -> str:
        start = launch(nproc) if nproc > 1 else [sys.executable]
        command = [*start, str(ROOT / "bench/model_sizes.py"), *map(str, arguments)]
        command.append(f"--layers={layers}")
        return f"{run(command)[0]['model_sizes']:.2f}"

    plain, *ours = (sizes(1, shards, "SGD") for shards in (0, 1, 2, 8))
    yield f"Model sizes of {layers} layers"
    yield f"Under SGD: a plain loop {plain}; 1, 2 and 8 shards {', '.join(ours)}"
    whole, split = sizes(4, 4, "AdamW"), sizes(4, 4, "AdamW", "--split")
    yield f"Under AdamW: a plain loop {sizes(1, 0, 'AdamW')}; 4 ranks {whole}; split {split}"


def compare_own_model(name: str, nproc: int, rounds: int) -> Iterator[Comparison | str]:
    work, steps = MODELS[name]
    say(f"{work}: {rounds} rounds")
    ours = launch(nproc, ROOT / "bench/python_own_model.py", name, steps)
    ddp = [*KEEP_FREED_MEMORY, *torchrun(nproc, "ddp_own_model", name, steps)]
    sides = {
        FAST: [*ours, "--fast-kernels"],
        EAGER: ddp,
        PLAIN: ours,
        COMPILED: [*ddp, "--compile=inductor"],
    }
    found = [{side: _speed(command) for side, command in sides.items()} for _ in range(rounds)]
    for own, peer in (FAST, EAGER), (FAST, COMPILED), (PLAIN, EAGER):
        pairs = [(speeds[own], speeds[peer]) for speeds in found]
        yield Comparison(f"{work}, {own} against {peer}", "samples/s", True, pairs)
    operations, peak = run([sys.executable, str(ROOT / "bench/operations.py"), name])[0].values()
    medians = {side: statistics.median(speeds[side] for speeds in found) for side in sides}
    shares = (f"{side} {own * operations / nproc / peak:.0%}" for side, own in medians.items())
    yield f"{work}, of a peak of {peak / 1e9:.0f} GFLOP/s a core: {', '.join(shares)}"


def compare_on_gpus(name: str, gpus: int, rounds: int) -> Iterator[Comparison]:
    """One of `peers.gpu_models` in bf16, compiled. Without a GPU, it is a miniature on the CPU."""
    nproc, device = gpus or 1, "cuda" if gpus else "cpu"
    work = (
        f"{GPU_MODELS[name]} {'on cuda' if gpus else 'in miniature'}, from Python, data in memory"
    )
    say(f"{work} (rounds: {rounds})")
    size = ["100", "--warm-up=20", "--compile=inductor"] if gpus else MINIATURE
    flags = [name, *size, "--bf16", f"--device={device}"]
    ours = launch(nproc, ROOT / "bench/python_own_model.py", *flags)
    sides = {
        COMPILED: torchrun(nproc, "ddp_own_model", *flags),
        "fastest kernels": [*ours, "--fastest"],
        "deterministic kernels": ours,
    }
    found = [{side: _speed(command) for side, command in sides.items()} for _ in range(rounds)]
    for own in list(sides)[1:]:
        pairs = [(speeds[own], speeds[COMPILED]) for speeds in found]
        yield Comparison(f"{work}, {own}, against {COMPILED}", "samples/s", True, pairs)
