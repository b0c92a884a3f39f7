"""The scripts of `examples/python` give the same bytes on 1 and 3 ranks, and after a kill."""

import os
import re
import signal
import subprocess
import time

import pytest
from helpers import COMMAND, ROOT, TEST_DATA, Job, launcher, log, run, with_test_data

EXAMPLES = ROOT / "examples/python"


def distilgpt2():
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.snapshot_download(
            "distilbert/distilgpt2", allow_patterns=["model.safetensors", "*.json", "*.txt"]
        )
    except Exception as error:  # noqa: BLE001
        pytest.skip(f"needs distilgpt2: {error}")


def train_twice(script, folder, *args):
    """On 1 rank, and on 3 with a kill at the first checkpoint. Returns the step of that one."""
    whole, killed = folder / "whole", folder / "killed"
    run(launcher(0), EXAMPLES / script, whole, *args)
    job = Job(launcher(3), EXAMPLES / script, killed, *args)
    while not any(killed.glob("checkpoints/step-*")):
        assert job.process.poll() is None, job.end(None)
        time.sleep(0.005)
    os.killpg(job.process.pid, signal.SIGKILL)
    job.end(None)
    said = run(launcher(3), EXAMPLES / script, killed, *args)
    files = [file.relative_to(whole) for file in whole.rglob("*model*.safetensors")]
    assert files and all((whole / own).read_bytes() == (killed / own).read_bytes() for own in files)
    subprocess.run([COMMAND, "diff", whole, killed], check=True)
    assert not re.search("warning: (?!rank . holds the run back)", said)
    return whole, int(re.search(r"resuming the run .* from step (\d+)", said)[1])


@pytest.mark.slow
class TestLanguage:
    def test_a_gpt_on_a_stream_in_its_own_loop(self, tmp_path):
        whole, step = train_twice("gpt_stream.py", tmp_path)
        first, second = log(whole, "val")
        assert 0 < step < 120 and second["loss"] < first["loss"] < 3.5

    @pytest.mark.long
    def test_lora_stores_its_base_once(self, tmp_path):
        pytest.importorskip("peft")
        distilgpt2()
        whole, step = train_twice("lora.py", tmp_path)
        assert step in (3, 6) and (whole / "adapter/adapter_model.safetensors").exists()
        (frozen,) = whole.glob("checkpoints/frozen-*")
        assert 320e6 < frozen.stat().st_size < 335e6
        for checkpoint in whole.glob("checkpoints/step-*"):
            assert sum(file.stat().st_size for file in checkpoint.iterdir()) < 5e6


@pytest.mark.slow
@with_test_data
class TestVision:
    @pytest.mark.long
    def test_a_timm_recipe(self, tmp_path):
        whole, step = train_twice("timm_recipe.py", tmp_path, TEST_DATA / "flowers")
        assert step % 5 and len(log(whole, "val")) == 3
        assert {"model-best.safetensors", "model-ema.safetensors"} < {
            f.name for f in whole.iterdir()
        }

    @pytest.mark.long
    def test_faster_rcnn_with_coco_scores(self, tmp_path):
        pytest.importorskip("pycocotools")
        coco = TEST_DATA / "coco"
        whole, step = train_twice(
            "faster_rcnn.py", tmp_path, coco / "images", coco / "instances.json"
        )
        assert step % 4 and [line["count"] for line in log(whole, "val")] == [24, 24]
        assert all(0 <= line["mAP"] <= line["AP50"] for line in log(whole, "val"))
