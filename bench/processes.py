"""Runs the two sides of a benchmark, and measures their memory.

Nothing here imports torch: pages shared with this process would lower the others' PSS.
"""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
ENVIRONMENT = os.environ | {
    "PYTHONPATH": str(ROOT / "bench"),
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
}

# Spares a peer page faults, as isotrain spares itself.
KEEP_FREED_MEMORY = ["env", "MALLOC_MMAP_MAX_=0", f"MALLOC_TRIM_THRESHOLD_={1 << 40}"]

Command = list[str]


def isotrain(*args: object) -> Command:
    return [str(ROOT / "target/release/isotrain"), *map(str, args)]


def launch(nproc: int, *script: object) -> Command:
    """Starts a script with the launcher of the package that this Python has."""
    launcher = str(Path(sys.executable).with_name("isotrain"))
    return [launcher, "launch", f"--nproc={nproc}", *map(str, script)]


def torchrun(nproc: int, module: str, *args: object) -> Command:
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={nproc}", *local]
    return [*launcher, "-m", f"peers.{module}", *map(str, args)]


def json_lines(text: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in text.splitlines() if line.startswith("{")]


def run(command: Command) -> list[dict[str, Any]]:
    """Returns the JSON lines that the command printed."""
    done = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr}")
    return json_lines(done.stdout)


def run_together(commands: list[Command]) -> list[dict[str, Any]]:
    """Returns the JSON lines that the first command printed."""
    with ThreadPoolExecutor(len(commands)) as pool:
        first, *_ = pool.map(run, commands)
    return first


def family(pid: int) -> Iterator[int]:
    yield pid
    for task in Path(f"/proc/{pid}/task").iterdir():
        for child in (task / "children").read_text().split():
            yield from family(int(child))


def pss_bytes(pid: int) -> int:
    rollup = Path(f"/proc/{pid}/smaps_rollup").read_text()
    return 1024 * sum(map(int, re.findall(r"^Pss:\s+(\d+) kB", rollup, re.MULTILINE)))


def memory_over_time(command: Command) -> list[int]:
    """The PSS of the command and its descendants together, read five times a second."""
    readings = []
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(command, env=ENVIRONMENT, stdout=output, stderr=output)
        while process.poll() is None:
            # A process may end while it is being read.
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                readings.append(sum(map(pss_bytes, family(process.pid))))
            time.sleep(0.2)
        if process.returncode:
            output.seek(0)
            sys.exit(f"{' '.join(command)} failed:\n{output.read()}")
    return readings


def peak_memory(command: Command) -> int:
    return max(memory_over_time(command))
