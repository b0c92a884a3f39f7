"""A small GPT on a packed stream of bytes, in a loop of its own with gradient accumulation.

    isotrain launch --nproc 2 gpt_stream.py runs/gpt [TEXT_FILE...]

Without files it learns Python's own help texts.
"""

import random
import sys
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import isotrain
import torch
from torch import Tensor, nn

CONTEXT, WIDTH, STEPS, ACCUMULATED = 64, 64, 120, 2
work_dir, *files = sys.argv[1:]
documents = [Path(file).read_bytes() for file in files] or [t.encode() for t in topics.values()]
paragraphs = [paragraph for document in documents for paragraph in document.split(b"\n\n")]
held_out, paragraphs = paragraphs[::20], [p for at, p in enumerate(paragraphs) if at % 20]


def packed(texts: list[bytes]) -> Iterator[Tensor]:
    """Joins texts, and cuts them into rows of one length."""
    tokens: list[int] = []
    for text in texts:
        tokens += [*text, 0]
        while len(tokens) > CONTEXT:
            yield torch.tensor(tokens[: CONTEXT + 1])
            del tokens[:CONTEXT]


def training_rows(shard: int, shards: int, epoch: int) -> Iterator[Tensor]:
    own = paragraphs[shard::shards]
    random.shuffle(own)  # The generator is this stream's own.
    return packed(own)


class GPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.tokens(tokens) + self.positions.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, tokens.device)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        logits: Tensor = self.head(hidden)
        return logits


def next_byte_loss(model: nn.Module, rows: Tensor) -> Tensor:
    return nn.functional.cross_entropy(model(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())


torch.manual_seed(0)
model = GPT()
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS // ACCUMULATED)
train = isotrain.DataLoader(isotrain.Stream(training_rows), 16, num_workers=1)
val = isotrain.DataLoader(list(packed(held_out))[:64], 32)

net = isotrain.DataParallel(model, shards=4, step=next_byte_loss)
state = {"optimizer": optimizer, "scheduler": scheduler}
with isotrain.Run(
    net, train, max_iters=STEPS, work_dir=work_dir, state=state, checkpoint_every=25
) as run:
    for batch in run.batches():
        net.train_step(batch)
        if (run.iter + 1) % ACCUMULATED == 0:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
        if (run.iter + 1) % 60 == 0:
            run.validate(val)
