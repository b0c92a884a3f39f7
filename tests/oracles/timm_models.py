"""timm's side of the tests of imported and exported weights.

timm_models.py logits OUT NAME SIZE [WEIGHTS]: saves a model, and its logits for images of SIZE.
timm_models.py exported FOLDER IMAGE...: runs the code in docs/weights.md, and prints predictions.
"""

import json
import os
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import timm
import torch
from PIL import Image
from safetensors.torch import load_file, save_file


def logits(out, name, size, weights=None):
    torch.manual_seed(0)
    state = load_file(weights) if weights else timm.create_model(name).state_dict()
    if not weights:
        # Initial weights would hide mistakes: some are all zeros, and others all ones.
        for tensor in filter(torch.is_floating_point, state.values()):
            tensor += 0.05 * torch.rand_like(tensor) - 0.02
    torch.save(state, Path(out) / "saved.pth")
    options = {"img_size": int(size)} if name.startswith("vit") else {}
    overlay = {"state_dict": state, "custom_load": False}
    model = timm.create_model(name, pretrained=True, pretrained_cfg_overlay=overlay, **options)
    images = torch.randn(2, 3, int(size), int(size))
    save_file({"images": images, "logits": model.eval()(images).detach()}, f"{out}/io.safetensors")


def exported(folder, *images):
    page = (Path(__file__).parents[2] / "docs/weights.md").read_text()
    code = page.split("## Export")[1]
    os.chdir(Path(folder).parent)
    (example,) = re.findall(r"```python\n(import timm.*?)```", code, re.DOTALL)
    Path("example.py").write_text(example)
    names = runpy.run_path("example.py")
    batch = torch.stack([names["transform"](Image.open(path).convert("RGB")) for path in images])
    session = onnxruntime.InferenceSession("model.onnx")
    by_onnx = torch.from_numpy(session.run(None, {"images": batch.numpy()})[0]).softmax(1)
    by_timm = names["model"](batch).softmax(1).detach()
    np.testing.assert_allclose(by_onnx, by_timm, atol=1e-4)
    found = [dict(zip(names["classes"], scores, strict=True)) for scores in by_onnx.tolist()]
    Path("predictions.json").write_text(json.dumps(found))


{"logits": logits, "exported": exported}[sys.argv[1]](*sys.argv[2:])
