"""transformer.py OUT WORKERS KILL_AT: GPT-2, with tied weights, dropout and ragged batches."""

import random
import sys

import isotrain
import torch
from helpers import KillOnceSaved
from torch.nn.utils.rnn import pad_sequence
from transformers import BatchEncoding, GPT2Config, GPT2LMHeadModel


class Sentences:
    def __len__(self):
        return 40

    def __getitem__(self, index):
        return (torch.arange(random.randint(2, 14)) * (index % 5 + 1)) % 49 + 1


def pad(sentences):
    ids = pad_sequence(sentences, batch_first=True)
    labels = ids.masked_fill(ids == 0, -100)
    return BatchEncoding({"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": labels})


def step(model, batch):
    return {"loss": model(**batch).loss, "num_samples": (batch.labels[:, 1:] >= 0).sum()}


out, workers, kill_at = sys.argv[1], *map(int, sys.argv[2:])
torch.manual_seed(0)
sizes = {"vocab_size": 50, "n_positions": 16, "n_embd": 32, "n_layer": 2, "n_head": 2}
model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=1, eos_token_id=1))
assert model.config.resid_pdrop > 0
adamw = torch.optim.AdamW(model.parameters(), 3e-3)
runner = isotrain.Runner(
    model, adamw, step=step, max_iters=6, shards=5, clip_norm=1, work_dir=out, checkpoint_every=4
)
runner.register_hook(KillOnceSaved(kill_at))
loader = isotrain.DataLoader(Sentences(), 13, num_workers=workers, collate_fn=pad)
runner.run([loader, loader])
assert model.lm_head.weight is model.transformer.wte.weight
