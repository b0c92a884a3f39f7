"""A module's modes: training or evaluation."""

from torch import nn


class Modes:
    """Switches to evaluation and back, without undoing what a hook has set for training."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self._training: dict[str, bool] | None = None
        self.resting = _resting_parts(module)
        """The names of the parts that `train` spares. A stored run keeps its own."""

    def train(self) -> None:
        """As `module.train()`, but a frozen part that the script has put in `eval()` stays so."""
        self.module.train()
        parts = dict(self.module.named_modules(remove_duplicate=False)) if self.resting else {}
        for part in (parts[name] for name in self.resting if name in parts):
            if not any(parameter.requires_grad for parameter in part.parameters()):
                part.eval()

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


def _resting_parts(module: nn.Module) -> list[str]:
    """The parts that are in evaluation mode within a module that is not.

    If the whole model is, as after `from_pretrained`, the script has said nothing of its parts.
    """
    return [
        f"{path}.{name}".lstrip(".")
        for path, owner in module.named_modules()
        if owner.training
        for name, part in owner.named_children()
        if not any(layer.training for layer in part.modules())
    ]
