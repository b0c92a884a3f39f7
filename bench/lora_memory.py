"""The peak memory of `examples/python/lora.py`, beside a plain loop on the same model and batches.

.venv/bin/python bench/lora_memory.py
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

EXAMPLE = Path(__file__).parents[1] / "examples/python/lora.py"
# It takes the place of the example's runner.
PLAIN_LOOP = """
torch.set_num_threads(1)
model.train()
for batch in list(torch.utils.data.DataLoader(samples, 6, collate_fn=collator))[:STEPS]:
    step(model, batch)["loss"].backward()
    optimizer.step()
    optimizer.zero_grad()
model.save_pretrained(str(work_dir / "adapter"))
"""


def peak_megabytes(script: str, folder: Path) -> float:
    process = subprocess.Popen([sys.executable, "-c", script, folder], stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"error: a side failed: run {EXAMPLE} to see why")
    return usage.ru_maxrss * 1024 / 1e6


if __name__ == "__main__":
    example = EXAMPLE.read_text()
    plain = example[: example.index("runner = ")].replace("import isotrain\n", "") + PLAIN_LOOP
    with tempfile.TemporaryDirectory() as name:
        theirs = peak_megabytes(plain, Path(name, "plain"))
        for shards in (1, 3):
            folder = Path(name, str(shards))
            ours = peak_megabytes(example.replace("shards=3", f"shards={shards}"), folder)
            newest = max(folder.glob("checkpoints/step-*"))
            size = sum(file.stat().st_size for file in newest.iterdir()) / 1e6
            print(
                f"shards={shards}: {ours:.0f} MB beside {theirs:.0f} MB, {ours / theirs:.2f}x;"
                f" a checkpoint has {size:.1f} MB"
            )
