"""isotrain's own optimizers, which update flat memory without the interpreter."""

from collections.abc import Iterable, Mapping
from typing import Self

from torch import Tensor

from . import _checks as check
from ._errors import Error
from ._native import NativeOptimizer
from ._parallel import DataParallel

Groups = Mapping[str, Mapping[str, float]]


class Optimizer:
    """Updates every parameter of a wrapped model that has a gradient, by PyTorch's formulas.

    `groups` gives multipliers by the start of a name, as `{"backbone.": {"lr_mult": 0.1}}`, or
    `decay_mult`. Without `decay_biases_and_norms`, parameters of one dimension have no decay.
    """

    _native: NativeOptimizer
    _module: object = None

    def __new__(cls, lr: object = 0, /, *_: object, **__: object) -> Self:
        if isinstance(lr, Iterable):
            raise TypeError(f"isotrain.{cls.__name__} takes no parameters: it updates the model's")
        return super().__new__(cls)

    def _bound_to(self, model: object) -> DataParallel:
        net = check.instance("model", model, DataParallel, "an isotrain.DataParallel")
        if self._module is not None and self._module is not net.module:
            raise ValueError("optimizer has the state of another model: make a new one")
        self._module = net.module
        return net

    @property
    def lr(self) -> float:
        return self._native.settings()[0]

    @lr.setter
    def lr(self, lr: float) -> None:
        self._native.set(check.number("lr", lr), self.momentum)

    @property
    def momentum(self) -> float:
        """For Adam, the first beta."""
        return self._native.settings()[1]

    @momentum.setter
    def momentum(self, momentum: float) -> None:
        self._native.set(self.lr, check.number("momentum", momentum))

    def step(self, model: DataParallel) -> None:
        """In a loop of your own, makes the update after `model.train_step`."""
        if not self._bound_to(model)._has_gradient:
            raise Error("isotrain's optimizers need the gradient of DataParallel.train_step")
        self._native.update(model._native())

    def state_dict(self) -> dict[str, Tensor]:
        """A copy of what it has accumulated, by parameter name."""
        return self._native.save()

    def load_state_dict(self, state_dict: Mapping[str, Tensor], model: DataParallel) -> None:
        """Takes back what `state_dict` gave, for that model."""
        self._native.load(self._bound_to(model)._native(), dict(state_dict))


def _rules(
    groups: Groups | None, decay_vectors: bool
) -> tuple[list[tuple[str, float, float]], bool]:
    rules = []
    for prefix, given in check.mapping("groups", groups).items():
        for key in (rule := check.mapping(f"groups[{prefix!r}]", given)):
            check.one_of(f"a key of groups[{prefix!r}]", key, ["lr_mult", "decay_mult"])
        lr, decay = (check.number(key, rule.get(key, 1)) for key in ["lr_mult", "decay_mult"])
        rules.append((str(prefix), lr, decay))
    return rules, bool(decay_vectors)


class SGD(Optimizer):
    """`torch.optim.SGD` without dampening. It takes no parameters: see `Optimizer`."""

    def __init__(
        self,
        lr: float,
        momentum: float = 0,
        *,
        weight_decay: float = 0,
        nesterov: bool = False,
        groups: Groups | None = None,
        decay_biases_and_norms: bool = True,
    ) -> None:
        self._native = NativeOptimizer.sgd(
            check.number("lr", lr),
            check.number("momentum", momentum),
            check.number("weight_decay", weight_decay),
            bool(nesterov),
            _rules(groups, decay_biases_and_norms),
        )


class Adam(Optimizer):
    """`torch.optim.Adam`. It takes no parameters: see `Optimizer`."""

    _usual_decay = 0.0
    _is_decoupled = False

    def __init__(
        self,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float | None = None,
        *,
        groups: Groups | None = None,
        decay_biases_and_norms: bool = True,
    ) -> None:
        kept = [check.number("betas", beta) for beta in check.items("betas", betas)]
        if len(kept) != 2 or max(kept) >= 1:
            raise ValueError(f"betas must be two numbers below 1, not {betas}")
        self._native = NativeOptimizer.adam(
            check.number("lr", lr),
            (kept[0], kept[1]),
            check.number("eps", eps, positive=True),
            self._usual_decay
            if weight_decay is None
            else check.number("weight_decay", weight_decay),
            self._is_decoupled,
            _rules(groups, decay_biases_and_norms),
        )


class AdamW(Adam):
    """Its weight decay is 0.01 by default, and shrinks the parameters directly."""

    _usual_decay = 0.01
    _is_decoupled = True
