"""Checks that huggingface_hub finds a fetched file in its cache: hub_cache.py CACHE MODEL PATH."""

import sys

from huggingface_hub import hf_hub_download

cache, model, path = sys.argv[1:]
assert hf_hub_download(model, "model.safetensors", cache_dir=cache, local_files_only=True) == path
