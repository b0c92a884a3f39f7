"""Models that people bring, with data in memory, for isotrain's side and DDP's."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

Batch = tuple[Tensor, Tensor]
BATCHES = 4


class Parts(NamedTuple):
    model: nn.Module
    optimizer: torch.optim.Optimizer
    step: Callable[[nn.Module, Batch], Tensor]
    data: Batch
    batch_size: int


def _classify(model: nn.Module, batch: Batch) -> Tensor:
    images = batch[0].contiguous(memory_format=torch.channels_last)
    return nn.functional.cross_entropy(model(images), batch[1])


def _continue_text(model: nn.Module, batch: Batch) -> Tensor:
    loss: Tensor = model(input_ids=batch[0], labels=batch[1]).loss
    return loss


def _classifier(model: nn.Module, side: int, batch_size: int, uses_adam: bool = False) -> Parts:
    model = model.to(memory_format=torch.channels_last)
    count = BATCHES * batch_size
    data = torch.randn(count, 3, side, side), torch.randint(1000, (count,))
    optimizer = (
        torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
        if uses_adam
        else torch.optim.SGD(model.parameters(), 1e-3, 0.9, fused=True)
    )
    return Parts(model, optimizer, _classify, data, batch_size)


def _gpt_2() -> Parts:
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(
        vocab_size=16384, n_positions=128, n_embd=384, n_layer=4, n_head=6, use_cache=False
    )
    model, words = GPT2LMHeadModel(config), torch.randint(config.vocab_size, (BATCHES * 8, 128))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    return Parts(model, optimizer, _continue_text, (words, words), 8)


def parts(name: str) -> Parts:
    torch.manual_seed(0)
    if name == "gpt2":
        return _gpt_2()
    if name == "vit_tiny":
        import timm

        model = timm.create_model("vit_tiny_patch16_224", img_size=112)
        return _classifier(model, 112, 32, uses_adam=True)
    import torchvision

    side, batch_size = {"resnet18": (64, 32), "resnet50": (112, 16)}.get(name, (112, 32))
    return _classifier(torchvision.models.get_model(name), side, batch_size)
