"""Replaces attributes of torch's classes and modules for a while."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager


@contextmanager
def patched(owner: object, replacements: Mapping[str, object]) -> Iterator[None]:
    """Afterwards, an attribute that `owner` only inherited is inherited again."""
    own = vars(owner)
    before = {name: own[name] for name in replacements if name in own}
    for name, value in replacements.items():
        setattr(owner, name, value)
    try:
        yield
    finally:
        for name in replacements:
            if name in before:
                setattr(owner, name, before[name])
            else:
                delattr(owner, name)
