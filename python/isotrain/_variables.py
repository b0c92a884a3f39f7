"""A module's tensors, as the engine must know them."""

import torch
from torch import Tensor, nn

from ._errors import Error


def uncompiled(module: nn.Module) -> nn.Module:
    """`torch.compile`'s wrapper would get into every name."""
    inner = module._modules.get("_orig_mod")
    return module if inner is None else inner


def named_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Its state dict's parameters and buffers themselves."""
    state = uncompiled(module).state_dict(keep_vars=True)
    return {
        name: value
        for name, value in state.items()
        if isinstance(value, Tensor) and not name.endswith("_extra_state")
    }


class Variables:
    def __init__(self, module: nn.Module) -> None:
        self.module = module = uncompiled(module)
        self.tensors = named_tensors(module)
        for name, tensor in self.tensors.items():
            if nn.parameter.is_lazy(tensor) or tensor.is_meta:
                raise ValueError(f"the model's `{name}` has no values yet: initialise it first")
        self.device = next((one.device for one in self.tensors.values()), torch.device("cpu"))
        self._parameters = {
            name: one for name, one in self.tensors.items() if isinstance(one, nn.Parameter)
        }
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

    def marks(self, by_value: bool) -> dict[str, object]:
        """For each parameter, what changes with it. Only its value shows a write to its `data`."""
        return {
            name: (
                one._version,
                one.data_ptr(),
                by_value and repr(one.detach().sum(dtype=torch.float32).item()),
            )
            for name, one in self._parameters.items()
        }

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
