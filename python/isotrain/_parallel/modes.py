"""What a module has beside its tensors: its modes, and whatever else hooks may set."""

from typing import Any

from torch import nn


class Modes:
    """Switches to evaluation and back, without undoing what a hook has set for training."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self._training: dict[str, bool] | None = None

    def of_training(self) -> dict[str, bool]:
        return self._training or {
            name: layer.training for name, layer in self.module.named_modules()
        }

    def evaluate(self) -> None:
        if self._training is None:
            self._training = self.of_training()
            self.module.eval()

    def go_back(self) -> None:
        if self._training is not None:
            self.set(self._training)
            self._training = None

    def set(self, training: dict[str, bool]) -> None:
        # First by the method, which a module may have overridden.
        self.module.train(training[""])
        for name, layer in self.module.named_modules():
            layer.training = training.get(name, layer.training)


class Attributes:
    """For checkpoints: the modes, the extra state, and plain attributes that have changed."""

    def __init__(self, modes: Modes) -> None:
        self.modes, self.module = modes, modes.module
        self._initial = self._plain()
        self._changed: set[tuple[str, str]] = set()

    def _plain(self) -> dict[tuple[str, str], object]:
        return {
            (name, key): value
            for name, layer in self.module.named_modules()
            for key, value in vars(layer).items()
            if isinstance(value, int | float | str) and key != "training"
        }

    def state_dict(self) -> dict[str, Any]:
        plain = self._plain()
        self._changed |= {key for key, value in plain.items() if self._initial.get(key) != value}
        return {
            "training": self.modes.of_training(),
            "requires_grad": {
                name: tensor.requires_grad for name, tensor in self.module.named_parameters()
            },
            "attributes": {key: value for key, value in plain.items() if key in self._changed},
            "extra": {
                name: layer.get_extra_state()
                for name, layer in self.module.named_modules()
                if type(layer).get_extra_state is not nn.Module.get_extra_state
            },
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.modes.set(state["training"])
        for name, parameter in self.module.named_parameters():
            parameter.requires_grad_(state["requires_grad"].get(name, parameter.requires_grad))
        for (name, key), value in state["attributes"].items():
            vars(self.module.get_submodule(name))[key] = value
        self._changed = set(state["attributes"])
        for name, extra in state["extra"].items():
            self.module.get_submodule(name).set_extra_state(extra)
