"""A module's tensors, as the engine must know them."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from .._base.errors import Error

TRAINABLE = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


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


@dataclass(frozen=True)
class Variable:
    """A parameter or a buffer, with all its names in alphabetical order. A tied one has several."""

    names: list[str]
    tensor: Tensor
    may_move: bool
    """True for an RNN's weight on a device, which `flatten_parameters` gives other memory."""


def _form(tensor: Tensor) -> tuple[torch.Size, torch.dtype, torch.device]:
    return tensor.shape, tensor.dtype, tensor.device


class Variables:
    """A module's parameters and buffers. They stay in the memory where the user has put them."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module = uncompiled(module)
        self.tensors = named_tensors(module)
        for name, tensor in self.tensors.items():
            if nn.parameter.is_lazy(tensor) or tensor.is_meta:
                raise ValueError(f"the model's `{name}` has no values yet: initialise it first")
        self.device = next((tensor.device for tensor in self.tensors.values()), torch.device("cpu"))
        self._forms = {name: _form(tensor) for name, tensor in self.tensors.items()}
        self._parameters = {
            name: tensor
            for name, tensor in self.tensors.items()
            if isinstance(tensor, nn.Parameter)
        }
        self._may_move = {
            id(weight)
            for owner in module.modules()
            if isinstance(owner, nn.RNNBase) and self.device.type != "cpu"
            for weight in owner.parameters()
        }
        known = set(map(id, self.tensors.values()))
        self._buffers = [
            (owner._buffers, name, buffer, f"{prefix}.{name}".lstrip("."))
            for prefix, owner in module.named_modules()
            for name, buffer in owner.named_buffers(recurse=False, remove_duplicate=False)
            if id(buffer) in known
        ]

    def sort(self) -> tuple[list[Variable], list[Variable]]:
        """The parameters that could be trained, in the module's order, and the rest by name."""
        by_id: dict[int, Variable] = {}
        for name, tensor in self.tensors.items():
            if tensor.layout != torch.strided:
                raise Error(f"variable `{name}` is not a dense tensor")
            if tensor.device != self.device:
                raise Error(f"the variables are on several devices: {self.device}, {tensor.device}")
            # A view of a parameter, such as a tied transpose, follows that parameter.
            if tensor.is_leaf:
                variable = Variable([], tensor, id(tensor) in self._may_move)
                names = by_id.setdefault(id(tensor), variable).names
                names[:] = sorted([*names, name])
        parameters: list[Variable] = []
        others: list[Variable] = []
        for variable in by_id.values():
            tensor = variable.tensor
            could_train = tensor.is_floating_point() or tensor.requires_grad
            is_parameter = isinstance(tensor, nn.Parameter) and could_train
            (parameters if is_parameter else others).append(variable)
        others.sort(key=lambda variable: variable.names)
        parameters += [variable for variable in others if variable.tensor.requires_grad]
        buffers = [variable for variable in others if not variable.tensor.requires_grad]
        _check(parameters, buffers)
        return parameters, buffers

    def marks(self, by_value: bool) -> dict[str, object]:
        """For each parameter, what changes with it. Only its value shows a write to its `data`."""
        return {
            name: (
                id(tensor) in self._may_move or (tensor._version, tensor.data_ptr()),
                by_value and repr(tensor.detach().sum(dtype=torch.float32).item()),
            )
            for name, tensor in self._parameters.items()
        }

    def take_back_buffers(self) -> None:
        """Turns `self.count = self.count + 1` into a change of the buffer that the engine knows."""
        for buffers, key, own, name in self._buffers:
            new = buffers.get(key)
            if new is not own:
                if new is None or (new.shape, new.dtype) != (own.shape, own.dtype):
                    raise Error(f"the buffer `{name}` has changed its shape or its type")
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

            if new is old and old is not None and _form(old) != self._forms[name]:
                raise Error(
                    f"the model's `{name}` has changed its shape, type or device since wrapping\n"
                    "hint: if it takes its shape from the first batch, run one before wrapping"
                )


def _check(parameters: list[Variable], buffers: list[Variable]) -> None:
    for variable in parameters:
        if variable.tensor.dtype not in TRAINABLE:
            raise Error(
                f"parameter `{variable.names[0]}` is of type {variable.tensor.dtype},"
                " which cannot be trained"
            )
    starts: dict[int, str] = {}
    for variable in [*parameters, *buffers]:
        name, tensor = variable.names[0], variable.tensor
        if tensor.numel() and (other := starts.setdefault(tensor.data_ptr(), name)) != name:
            raise Error(
                f"`{other}` and `{name}` are separate variables in the same memory\n"
                "hint: tie them by assigning one to the other, or part them with clone()"
            )


def describe(parameters: list[Variable], buffers: list[Variable]) -> dict[str, str]:
    """For each name, everything on which the ranks must agree."""
    description = {}
    for role, variables in [("parameter", parameters), ("buffer", buffers)]:
        for variable in variables:
            (first, *tied), tensor = variable.names, variable.tensor
            frozen = "frozen " if role == "parameter" and not tensor.requires_grad else ""
            order = "" if tensor.is_contiguous() else f" with strides {list(tensor.stride())}"
            description[first] = f"a {frozen}{role} of {list(tensor.shape)} × {tensor.dtype}{order}"
            description |= dict.fromkeys(tied, f"tied to `{first}`")
    return description
