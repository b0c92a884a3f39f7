"""A module's tensors and modes, as the engine must know and keep them."""

from typing import Any

import torch
from torch import Tensor, nn

from ._errors import Error


def named_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Its state dict's tensors themselves."""
    state = module.state_dict(keep_vars=True)
    return {name: value for name, value in state.items() if isinstance(value, Tensor)}


class Variables:
    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.tensors = named_tensors(module)
        for name, tensor in self.tensors.items():
            if nn.parameter.is_lazy(tensor) or tensor.is_meta:
                raise ValueError(f"the model's `{name}` has no values yet: initialise it first")
        self.device = next((one.device for one in self.tensors.values()), torch.device("cpu"))
        known = set(map(id, self.tensors.values()))
        self._buffers = [
            (owner._buffers, name, buffer, f"{prefix}.{name}".lstrip("."))
            for prefix, owner in module.named_modules()
            for name, buffer in owner.named_buffers(recurse=False, remove_duplicate=False)
            if id(buffer) in known
        ]

    def listed(self) -> list[tuple[str, Tensor, bool]]:
        """With whether each is a parameter that could be trained."""
        return [
            (
                name,
                tensor,
                isinstance(tensor, nn.Parameter)
                and (tensor.is_floating_point() or tensor.requires_grad),
            )
            for name, tensor in self.tensors.items()
        ]

    def take_back_buffers(self) -> None:
        """Turns `self.count = self.count + 1` into a change of the buffer that the engine knows."""
        for buffers, key, own, name in self._buffers:
            new = buffers.get(key)
            if new is not own:
                if new is None or (new.shape, new.dtype) != (own.shape, own.dtype):
                    raise Error(f"the buffer `{name}` changed its shape or its type in a step")
                own.detach().copy_(new.detach())
                buffers[key] = own

    def check_unchanged(self) -> None:
        """A tensor that came later would be trained on this rank's shards alone, and not saved."""
        self.take_back_buffers()
        now = named_tensors(self.module)
        for name in now.keys() | self.tensors.keys():
            new, old = now.get(name), self.tensors.get(name)
            if new is not old and (old is None or new is None or isinstance(new, nn.Parameter)):
                raise Error(f"the model's `{name}` was added, removed or replaced after wrapping")


class Modes:
    """Switches to evaluation and back, without undoing what a hook has set for training."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self._training: dict[str, bool] | None = None

    def _now(self) -> dict[str, bool]:
        return {name: one.training for name, one in self.module.named_modules()}

    def evaluate(self) -> None:
        if self._training is None:
            self._training = self._now()
            self.module.eval()

    def go_back(self) -> None:
        if self._training is not None:
            self._set(self._training)
            self._training = None

    def _set(self, training: dict[str, bool]) -> None:
        # First by the method, which a module may have overridden.
        self.module.train(training[""])
        for name, one in self.module.named_modules():
            one.training = training.get(name, one.training)

    def state_dict(self) -> dict[str, Any]:
        trained = {name: one.requires_grad for name, one in self.module.named_parameters()}
        return {"training": self._training or self._now(), "requires_grad": trained}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._set(state["training"])
        for name, parameter in self.module.named_parameters():
            parameter.requires_grad_(state["requires_grad"].get(name, parameter.requires_grad))
