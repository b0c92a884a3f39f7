"""A module's modes: training or evaluation."""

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
