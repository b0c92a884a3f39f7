"""A model's layers and their settings, by which a resume finds changes that keep the shapes."""

from typing import Any

from torch import nn

from .._distributed.job import warn

# For each module: its class, whether that is torch's, and its settings.
Layers = dict[str, list[Any]]
# These change no result.
_HARMLESS = {"inplace", "training"}


def layers_of(module: nn.Module) -> Layers:
    return {name: _describe(layer) for name, layer in module.named_modules()}


def _describe(layer: nn.Module) -> list[Any]:
    kind = type(layer)
    is_torchs = kind.__module__.startswith("torch.nn.modules.")
    # Another class's numbers and strings may well be a rank, a count or a path.
    kinds = (bool, int, float, str, tuple) if is_torchs else (bool, float)
    names = getattr(kind, "__constants__", []) if is_torchs else vars(layer)
    settings = {
        name: repr(float(value) if type(value) is int else value).removesuffix(".0")
        for name in names
        if name[0] != "_"
        and name not in _HARMLESS
        and type(value := vars(layer).get(name)) in kinds
    }
    return [kind.__name__, is_torchs, settings]


def _differences(before: Layers, now: Layers) -> list[tuple[str, bool]]:
    """Each with whether it is certain to matter. A library's new version may cause the rest."""
    found = []
    for name in dict.fromkeys([*before, *now]):
        old, new = (layers.get(name, ["nothing", False, {}]) for layers in (before, now))
        subject = f"`{name}`" if name else "the model"
        if old[0] != new[0]:
            matters = all(own[1] or own[0] == "nothing" for own in (old, new))
            has_effect = {old[0], new[0]} != {"nothing", "Identity"}
            found += [(f"{subject} was {old[0]}, and is now {new[0]}", matters)] * has_effect
            continue
        for key in (key for key in old[2] if new[2].get(key, old[2][key]) != old[2][key]):
            place = f"{name}.{key}".lstrip(".")
            found.append((f"`{place}` was {old[2][key]}, and is now {new[2][key]}", new[1]))
    return found


def check_same_layers(built: Layers, saved: Layers, now: Layers, is_allowed: bool) -> None:
    """The model may be as the script `built` it, or as hooks had left it when it was `saved`."""
    found = _differences(built, now) if _differences(saved, now) else []
    certain = [text for text, matters in found if matters]
    if certain and not is_allowed:
        raise ValueError(
            f"the run cannot be resumed, since the model has changed: {'; '.join(certain[:3])}\n"
            "hint: undo the change, choose another folder, or pass allow_new_model=True"
        )
    if found:
        warn(
            f"the model has changed, so the weights may differ from an unbroken run's:"
            f" {found[0][0]}"
        )
