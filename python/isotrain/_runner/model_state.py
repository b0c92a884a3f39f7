"""A model in a checkpoint: its weights, and everything else that its next step depends on."""

import json
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .. import _native
from .._base.errors import Error
from .._base.storable import overwrite, restored, storable
from .._distributed.group import all_gather_json
from .._native import Checkpoint
from .._parallel.modes import Modes
from .._parallel.replica import Replica
from .._state import state_dict as state_codec
from .._state.cells import checksum
from .._state.saving import StateSaver
from .layers import check_same_layers, layers_of
from .stored_weights import StoredWeights

# The files beside the weights. See `docs/checkpoints.md`.
SETTINGS, UNLISTED, GRADIENTS, SHARDS = "attributes", "unlisted", "gradients", "shard-state"


class ModelState:
    def __init__(self, replica: Replica, modes: Modes, work_dir: str) -> None:
        """What cannot be saved does not wait for the first checkpoint to say so."""
        self._replica, self._modes, self._job = replica, modes, replica.group.job
        self._variables, self._module = replica.steps.variables, modes.module
        self._saver = StateSaver(
            replica.turns.states, lambda: replica.turns.local, replica.device.torch
        )
        self._checksums = {name: checksum(own) for name, own in self._unlisted().items()}
        self._built = layers_of(self._module)
        self._variables.check_unchanged()
        self.weights = StoredWeights(self._variables, self._job, work_dir)
        state_codec.encode(self._settings(), "the model")
        self._saved: dict[str, Any] = {}

    def prepare_to_save(self) -> None:
        """It fails if the ranks' parameters have drifted apart."""
        self._variables.check_unchanged()
        self._replica.turns.between_passes()
        self._replica.check_ranks_are_equal()

    def buffer_names(self) -> list[str]:
        weights = self._variables.weights().items()
        return list(
            storable({name: own for name, own in weights if not isinstance(own, nn.Parameter)})
        )

    def _unlisted(self) -> dict[str, Tensor]:
        """The parameters and broadcast buffers that the state dict does not hold as they are."""
        variables = self._variables
        listed = set(map(id, variables.weights().values()))
        places = self._replica.turns.buffers.places
        tensors = {name: variables.tensors[name] for name in variables.unlisted}
        tensors = {name: own for name, own in tensors.items() if isinstance(own, nn.Parameter)}
        tensors |= {
            at.name: self._replica.turns.buffers.layout.tensors[slot] for slot, at in places
        }
        return {name: own for name, own in tensors.items() if id(own) not in listed}

    def _settings(self) -> dict[str, Any]:
        module = self._module
        return {
            "shards": self._replica.place.shards,
            "layers": json.dumps([self._built, layers_of(module)]),
            "reshaped": self._variables.reshaped(),
            "training": self._modes.of_training(),
            "resting": self._modes.resting,
            "requires_grad": {name: own.requires_grad for name, own in module.named_parameters()},
            "extra": {
                name: layer.get_extra_state()
                for name, layer in module.named_modules()
                if type(layer).get_extra_state is not nn.Module.get_extra_state
            },
        }

    def save(self, checkpoint: Checkpoint) -> None:
        own = self._saver.encode()
        by_rank = self._job.gather_parts([_native.encode_tensors(own)] if own else [])
        self.weights.put_best(checkpoint)
        if self._job.rank != 0:
            return
        layout = self._replica.parameters
        gradients = (
            zip(layout.names, layout.tensors, strict=True) if self._replica.passes.manual else []
        )
        files = {
            SETTINGS: state_codec.encode(self._settings(), "the model"),
            # The script itself gives a frozen base model, or a table of constants, its values.
            UNLISTED: {
                name: tensor.detach()
                for name, tensor in self._unlisted().items()
                if tensor.requires_grad or checksum(tensor) != self._checksums.get(name)
            },
            GRADIENTS: {
                name: parameter.grad.detach().to_dense()
                for name, parameter in gradients
                if parameter.grad is not None
            },
            SHARDS: {
                name: tensor
                for part in by_rank
                for name, tensor in _native.decode_tensors(part).items()
            },
        }
        for name, tensors in files.items():
            if tensors:
                checkpoint.put_tensors(name, storable(tensors))

    def read(self, checkpoint: Checkpoint, allows_new_model: bool) -> None:
        """`load` must follow."""
        tensors = checkpoint.take_tensors(SETTINGS)
        self._saved = state_codec.decode(tensors) if tensors else {}
        self.weights.read(checkpoint)
        self._allows_new_model = allows_new_model

    def load_weights(self, keeps: bool) -> None:
        self._replica.turns.between_passes()
        self.weights.load(self._saved.get("reshaped", []), keeps)
        self._replica.turns.between_passes()
        if layers := self._saved.pop("layers", None):
            built, saved = json.loads(layers)
            check_same_layers(built, saved, self._built, self._allows_new_model)
            self._built = self._built if self._allows_new_model else built

    @torch.no_grad()
    def load(self, checkpoint: Checkpoint) -> None:
        """`finish_loading` must follow, once the hooks have set the run up."""
        self.load_weights(keeps=False)
        unlisted = self._unlisted()
        for name, tensor in restored(checkpoint.take_tensors(UNLISTED)).items():
            if name not in unlisted or unlisted[name].shape != tensor.shape:
                raise Error(
                    f"the run cannot be resumed: the model's `{name}` is gone, or reshaped\n"
                    "hint: undo the change to the model, or choose another folder"
                )
            overwrite(unlisted[name], tensor)
            self._checksums.pop(name, None)
        gradients, layout = restored(checkpoint.take_tensors(GRADIENTS)), self._replica.parameters
        for name, parameter in zip(layout.names, layout.tensors, strict=True):
            parameter.grad = None
            if name in gradients:
                parameter.grad = torch.empty_like(parameter).copy_(gradients[name])
        if self._saved:
            self._load_settings(self._saved, checkpoint.take_tensors(SHARDS))

    def _load_settings(self, settings: dict[str, Any], shards: dict[str, Tensor]) -> None:
        module = self._module
        self._modes.set(settings["training"])
        self._modes.resting = settings.get("resting", [])
        for name, parameter in module.named_parameters():
            parameter.requires_grad_(settings["requires_grad"].get(name, parameter.requires_grad))
        for name, extra in settings["extra"].items():
            module.get_submodule(name).set_extra_state(extra)
        if "attributes" in settings:
            attributes = settings["attributes"].items()
            self._saver.load_released(
                [(module.get_submodule(name), key, value) for (name, key), value in attributes]
            )
        else:
            self._saver.load(shards, settings["shards"])

    def finish_loading(self, rehearsals: list[Callable[[], None]]) -> None:
        """Runs those `rehearsals` that lazy set-up needs, and undoes their other effects."""
        turns, before = self._replica.turns, None
        turns.between_passes()
        for rehearse in rehearsals:
            if not any(all_gather_json(self._job, self._saver.needs_rehearsal())):
                break
            before = before or turns.snapshot()
            rehearse()
        self._saver.finish(before)
