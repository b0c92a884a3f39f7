"""The steps of an mmengine model, in the form of the engine's own. It needs no import."""

from typing import Any

import torch

from .._base.upstream import base_named


def forward_to_loss(model: Any, batch: Any) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    """What mmengine's wrapper for DDP does before the backward pass."""
    data = model.data_preprocessor(batch, True)
    losses = model(**data, mode="loss") if isinstance(data, dict) else model(*data, mode="loss")
    loss, log_vars = model.parse_losses(losses)
    return loss, log_vars


class MMEngineSteps:
    def __init__(self, model: Any) -> None:
        self._model = model
        self.updates_itself = False

    @classmethod
    def of(cls, module: object) -> "MMEngineSteps | None":
        return cls(module) if base_named(module, "mmengine", "BaseModel") else None

    @property
    def has_own_step(self) -> bool:
        base: Any = base_named(self._model, "mmengine", "BaseModel")
        return type(self._model).train_step is not base.train_step

    def train_step(self, batch: Any, optim_wrapper: Any) -> dict[str, Any]:
        model = self._model
        if self.updates_itself:
            return {"log_vars": model.train_step(batch, optim_wrapper)}
        if self.has_own_step:
            raise ValueError(
                f"{type(model).__name__} has a train_step of its own, which for mmengine updates"
                " the weights\nhint: give the Runner manual_optimization=True"
            )
        loss, log_vars = forward_to_loss(model, batch)
        return {"loss": loss, "log_vars": log_vars}

    def val_step(self, batch: Any) -> dict[str, Any]:
        return {"outputs": self._model.val_step(batch)}
