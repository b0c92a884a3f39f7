"""Tells OpenMMLab's objects from others, without importing any of its packages."""

import re

PACKAGES = re.compile(r"mm(engine|cv|pretrain|cls|det|det3d|seg|ocr|action|gen|agic|pose|yolo)\b")


def is_upstreams(code: object) -> bool:
    """True for a class or a function that one of OpenMMLab's packages defines."""
    return bool(PACKAGES.match(getattr(code, "__module__", None) or ""))


def base_named(value: object, package: str, name: str) -> type | None:
    """The class of that name and package that the value's own derives from, if any."""
    bases = (base for base in type(value).__mro__ if base.__name__ == name)
    return next((base for base in bases if base.__module__.startswith(f"{package}.")), None)
