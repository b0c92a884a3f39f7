"""Finds the user's own code on a stack, for messages."""

import os
import traceback
from pathlib import Path
from types import FrameType

import torch

_LIBRARIES = f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[1]}{os.sep}"


def is_library(frame: FrameType) -> bool:
    """True for torch's code and isotrain's."""
    return frame.f_code.co_filename.startswith(_LIBRARIES)


def caller(frame: FrameType | None) -> str | None:
    """The innermost function outside torch and isotrain, such as `loss (train.py:12)`."""
    for outer, line in traceback.walk_stack(frame) if frame else []:
        if not is_library(outer):
            return f"{outer.f_code.co_name} ({outer.f_code.co_filename}:{line})"
    return None
