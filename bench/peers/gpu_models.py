"""ResNet-50 and GPT-2 small at the sizes that fill a GPU, with data in memory.

They need nothing but torch and torchvision, which is all that a GPU machine is asked to have.
"""

import torch
from torch import Tensor, nn

from peers.own_models import BATCHES, Batch, Parts


class Block(nn.Module):
    HEAD_WIDTH = 64

    def __init__(self, width: int) -> None:
        super().__init__()
        self.to_heads = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.from_heads = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU("tanh"),
            nn.Linear(4 * width, width),
        )

    def forward(self, hidden: Tensor) -> Tensor:
        heads = self.to_heads(hidden).unflatten(2, (3, -1, self.HEAD_WIDTH))
        query, key, value = heads.permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.from_heads(attended.transpose(1, 2).flatten(2))
        result: Tensor = hidden + self.mlp(hidden)
        return result


class Gpt2(nn.Module):
    """It returns the loss, so that the compiler can fuse that with the last layer."""

    def __init__(self, words: int, length: int, width: int, layers: int) -> None:
        super().__init__()
        self.words = nn.Embedding(words, width)
        nn.init.normal_(self.words.weight, std=0.02)
        self.positions = nn.Parameter(0.02 * torch.randn(length, width))
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)), nn.LayerNorm(width))

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        hidden = self.blocks(self.words(tokens) + self.positions)
        logits = nn.functional.linear(hidden, self.words.weight)
        return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def _continue_text(model: nn.Module, batch: Batch) -> Tensor:
    loss: Tensor = model(*batch)
    return loss


def _classify_bytes(model: nn.Module, batch: Batch) -> Tensor:
    images = batch[0].permute(0, 3, 1, 2) / 255
    return nn.functional.cross_entropy(model(images), batch[1])


def gpt_2_small(device: str, ranks: int) -> Parts:
    # GPT-2's 50,257 words are rounded up to a multiple of 128, as is usual for speed.
    sizes, batch_size = ((50304, 1024, 768, 12), 16) if device == "cuda" else ((128, 8, 64, 1), 2)
    model, batch_size = Gpt2(*sizes).to(device), batch_size * ranks
    text = torch.randint(sizes[0], (BATCHES * batch_size, sizes[1] + 1))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    data = text[:, :-1].contiguous(), text[:, 1:].contiguous()
    return Parts(model, optimizer, _continue_text, data, batch_size)


def resnet_50(device: str, ranks: int) -> Parts:
    import torchvision

    side, batch_size = (224, 256 * ranks) if device == "cuda" else (32, 4 * ranks)
    model = torchvision.models.resnet50().to(device, memory_format=torch.channels_last)
    count = BATCHES * batch_size
    images = torch.randint(256, (count, side, side, 3), dtype=torch.uint8)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, 0.9, fused=True)
    data = images, torch.randint(1000, (count,))
    return Parts(model, optimizer, _classify_bytes, data, batch_size)


MODELS = {"resnet50_224": resnet_50, "gpt2_small": gpt_2_small}
