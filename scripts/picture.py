"""Redraws the README's picture, from what the commands in it print. Run it after `make build`."""

import html
import os
import signal
import subprocess
import tempfile
from collections.abc import Iterator

from toolchain import ROOT

TRAIN = "isotrain train fashion-mnist"
KILL_AT = "epoch 4/5  train"
# Each with its comment.
COMMANDS = [
    (f"{TRAIN} --nproc 2 --min-nproc 1 --out runs/killed", "rank 0 gets a kill -9"),
    (f"{TRAIN} --nproc 2 --out runs/unbroken >/dev/null 2>&1", ""),
    ("sha256sum runs/*/model.safetensors", ""),
]
FONT, LINE, MARGIN = 13, 17, 16
STYLE = f"""
text {{ font: {FONT}px ui-monospace, Menlo, Consolas, monospace; fill: #aab2c0; white-space: pre }}
.command {{ fill: #fff; font-weight: bold }} .comment {{ fill: #7cb7ff; font-weight: normal }}
.warning {{ fill: #ffcc66 }} .sum {{ fill: #8be09a }}"""


def output_of(command: str, folder: str, kills_a_rank: bool) -> Iterator[str]:
    path = {"PATH": f"{ROOT / 'target/release'}:{os.environ['PATH']}"}
    with subprocess.Popen(
        ["sh", "-c", f"exec 2>&1; exec {command}"],
        cwd=folder,
        env=os.environ | path,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        for line in process.stdout or []:
            yield line.rstrip()
            if kills_a_rank and line.startswith(KILL_AT):
                ranks = subprocess.check_output(["pgrep", "-P", str(process.pid)]).split()
                os.kill(int(ranks[0]), signal.SIGKILL)
    if process.returncode:
        raise SystemExit(f"error: `{command}` exited with status {process.returncode}")


def main() -> None:
    rows: list[tuple[str, str, str]] = []
    with tempfile.TemporaryDirectory() as folder:
        for command, comment in COMMANDS:
            rows.append(("command", f"$ {command}", comment and f"    # {comment}"))
            for line in output_of(command, folder, kills_a_rank="kill" in comment):
                kind = "warning" if line.startswith("warning") else ""
                rows.append(("sum" if "sum" in command else kind, line, ""))
    columns = max(len(text + comment) for _, text, comment in rows)
    width, height = round(0.61 * FONT * columns) + 2 * MARGIN, LINE * len(rows) + 2 * MARGIN
    texts = [
        f'<text x="{MARGIN}" y="{MARGIN + FONT + LINE * number}" class="{kind}">{html.escape(text)}'
        f'<tspan class="comment">{comment}</tspan></text>\n'
        for number, (kind, text, comment) in enumerate(rows)
    ]
    (ROOT / "docs/run.svg").write_text(
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" viewBox="0 0 {width} {height}"'
        f' xml:space="preserve">\n<style>{STYLE}</style>\n'
        f'<rect width="100%" height="100%" rx="8" fill="#161b24"/>\n{"".join(texts)}</svg>\n'
    )


if __name__ == "__main__":
    main()
