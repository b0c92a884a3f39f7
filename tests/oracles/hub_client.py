"""Fetches with huggingface_hub, and compares the caches: hub_client.py HUB TOKEN CACHE MODEL...

HUB is a mock on loopback, and TOKEN the file of the user's token.
"""

import os
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

hub, token, ours, *models = sys.argv[1:]
theirs = tempfile.TemporaryDirectory()
os.environ.pop("HF_TOKEN", None)
os.environ |= {"HF_ENDPOINT": hub, "HF_TOKEN_PATH": token, "HF_HOME": theirs.name}
os.environ |= {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

from huggingface_hub import errors, hf_hub_download  # noqa: E402

for model in models:
    name, _, revision = model.partition("@")
    where = {"revision": revision or None, "cache_dir": f"{theirs.name}/hub"}
    hf_hub_download(name, "model.safetensors", **where)
    with suppress(errors.EntryNotFoundError, errors.GatedRepoError):
        hf_hub_download(name, "config.json", **where)


def files(cache):
    found = Path(cache).glob("models--*/**/*")
    return {str(path.relative_to(cache)): path.read_bytes() for path in found if path.is_file()}


expected = files(f"{theirs.name}/hub")
assert len(expected) == 4 * len(models) - 1, sorted(expected)
assert files(ours) == expected, files(ours).keys() ^ expected.keys()
