"""A module's tensors, as the engine must know them."""

from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from .._base.errors import Error
from .._base.storable import storable
from .._state.cells import checksum, is_writable, storage_of

TRAINABLE = (
    torch.float32,
    torch.float64,
    torch.float16,
    torch.bfloat16,
    torch.complex64,
    torch.complex128,
)


def uncompiled(module: nn.Module) -> nn.Module:
    """`torch.compile`'s wrapper would get into every name."""
    # A scripted module's children have no `get`.
    inner = dict(module._modules.items()).get("_orig_mod")
    return module if inner is None else inner


def named_tensors(module: nn.Module) -> dict[str, Tensor]:
    """The tensors of its state dict, which are usually its parameters and buffers themselves."""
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
    shares_memory: bool


@dataclass(frozen=True)
class BufferPlace:
    """Where a module has registered a buffer."""

    name: str
    owner: nn.Module
    key: str

    def get(self) -> Tensor | None:
        buffers = self.owner._buffers
        # A scripted module's buffers have no `get`.
        return buffers[self.key] if self.key in buffers else None  # noqa: SIM401

    def set(self, tensor: Tensor) -> None:
        self.owner._buffers[self.key] = tensor

    @property
    def is_persistent(self) -> bool:
        return self.key not in self.owner._non_persistent_buffers_set

    @property
    def is_statistic(self) -> bool:
        """True for a norm's running statistics, which are meant to follow one shard's samples."""
        return self.key in ("running_mean", "running_var", "num_batches_tracked")


def buffer_places(module: nn.Module) -> list[BufferPlace]:
    return [
        BufferPlace(f"{prefix}.{key}".lstrip("."), owner, key)
        for prefix, owner in module.named_modules()
        for key, _ in owner.named_buffers(recurse=False, remove_duplicate=False)
    ]


def _form(tensor: Tensor) -> tuple[torch.Size, torch.dtype, torch.device]:
    return tensor.shape, tensor.dtype, tensor.device


def _find_tensors(module: nn.Module) -> tuple[dict[str, Tensor], set[str]]:
    """Its parameters and persistent buffers, and the names of those that its state dict lacks.

    An override of `state_dict` may rename a tensor, leave it out, or give a converted copy of it.
    """
    listed = named_tensors(module)
    registered = dict[str, Tensor](module.named_parameters(remove_duplicate=False))
    for place in buffer_places(module):
        if place.is_persistent and (buffer := place.get()) is not None:
            registered[place.name] = buffer
    ids = set(map(id, registered.values()))
    if not ids.issuperset(map(id, listed.values())):
        # What comes again in a second call is no copy.
        again = named_tensors(module)
        listed = {name: own for name, own in listed.items() if again.get(name) is own}
    ids = set(map(id, listed.values()))
    unlisted = {name: own for name, own in registered.items() if id(own) not in ids}
    return listed | unlisted, set(unlisted)


class Variables:
    """A module's parameters and buffers. They stay in the memory where the user has put them."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module = uncompiled(module)
        self.tensors, self.unlisted = _find_tensors(module)
        """As they were when the module was wrapped. A buffer may have been replaced since."""
        for name, tensor in self.tensors.items():
            if nn.parameter.is_lazy(tensor) or tensor.is_meta:
                raise ValueError(f"the model's `{name}` has no values yet: initialise it first")
        self.device = next((tensor.device for tensor in self.tensors.values()), torch.device("cpu"))
        self._forms = {name: _form(tensor) for name, tensor in self.tensors.items()}
        # These are saved, and not broadcast.
        self._sparse = {
            name: own for name, own in self.tensors.items() if own.layout != torch.strided
        }

    def describe_sparse(self) -> dict[str, str]:
        """The ranks must have built them alike."""
        return {
            name: f"of checksum {checksum(part):x}" for name, part in storable(self._sparse).items()
        }

    def weights(self) -> dict[str, Tensor]:
        """What the weights' file holds."""
        return named_tensors(self.module)

    def sort(self) -> tuple[list[Variable], list[Variable]]:
        """The parameters that could be trained, in the module's order, and the rest by name."""
        tensors = self._transient_buffers() | self.tensors
        for name, tensor in tensors.items():
            if tensor.layout != torch.strided and tensor.requires_grad:
                raise Error(
                    f"parameter `{name}` is sparse, and cannot be trained, as under DDP\n"
                    "hint: train its values as a dense parameter, and build it in the step"
                )
            if tensor.device != self.device:
                raise Error(f"the variables are on several devices: {self.device}, {tensor.device}")
        may_move = {
            id(weight)
            for owner in self.module.modules()
            if isinstance(owner, nn.RNNBase) and self.device.type != "cpu"
            for weight in owner.parameters()
        }
        sharers = Counter(map(storage_of, {id(own): own for own in tensors.values()}.values()))
        by_id: dict[int, Variable] = {}
        for name, tensor in tensors.items():
            # A view of a parameter, such as a tied transpose, follows that parameter.
            if tensor.is_leaf and name not in self._sparse:
                is_shared = sharers[storage_of(tensor)] > 1
                variable = Variable([], tensor, id(tensor) in may_move, is_shared)
                names = by_id.setdefault(id(tensor), variable).names
                names[:] = sorted([*names, name])
        parameters: list[Variable] = []
        others: list[Variable] = []
        for variable in by_id.values():
            tensor = variable.tensor
            could_train = tensor.is_floating_point() or tensor.is_complex()
            is_parameter = isinstance(tensor, nn.Parameter) and could_train
            (parameters if is_parameter else others).append(variable)
        others.sort(key=lambda variable: variable.names)
        parameters += [variable for variable in others if variable.tensor.requires_grad]
        buffers = [variable for variable in others if not variable.tensor.requires_grad]
        _check(parameters)
        return parameters, buffers

    def _transient_buffers(self) -> dict[str, Tensor]:
        """Those with `persistent=False` that can be broadcast with the rest."""
        return {
            place.name: buffer
            for place in buffer_places(self.module)
            if not place.is_persistent and (buffer := place.get()) is not None
            if is_writable(buffer) and buffer.device == self.device and not buffer.requires_grad
        }

    def reshaped(self) -> list[str]:
        """The weights that have another shape than they were built with."""
        built, weights = self._forms, self.weights().items()
        return [name for name, own in weights if name in built and own.shape != built[name][0]]

    def check_unchanged(self) -> None:
        """A tensor that came later would be trained on this rank's shards alone, and not saved."""
        now, _ = _find_tensors(self.module)
        for name in now.keys() | self.tensors.keys():
            new, old = now.get(name), self.tensors.get(name)
            if old is None or new is None or (new is not old and isinstance(new, nn.Parameter)):
                raise Error(
                    f"the model's `{name}` was added, removed or replaced after wrapping\n"
                    "hint: change the model's structure, as pruning does, before the run"
                )
            # A buffer may take another shape. One that is assigned is copied to the model's device.
            compared = slice(not isinstance(new, nn.Parameter), 3 if new is old else 2)
            if _form(new)[compared] != self._forms[name][compared]:
                raise Error(
                    f"the model's `{name}` has changed its shape, type or device since wrapping\n"
                    "hint: if it takes its shape from the first batch, run one before wrapping"
                )


def _check(parameters: list[Variable]) -> None:
    for variable in parameters:
        asked = getattr(variable.tensor, "grad_dtype", None)
        if variable.tensor.requires_grad and asked not in (None, variable.tensor.dtype):
            raise Error(
                f"`{variable.names[0]}` has the grad_dtype {asked}, and isotrain keeps gradients"
                " in their parameters' types\nhint: keep the parameter in float32, and pass"
                ' precision="bf16"'
            )
        if variable.tensor.dtype not in TRAINABLE and variable.tensor.requires_grad:
            raise Error(
                f"parameter `{variable.names[0]}` is of type {variable.tensor.dtype},"
                " which cannot be trained"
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
