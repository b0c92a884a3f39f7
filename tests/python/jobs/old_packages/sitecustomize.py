"""Lets the packages of OpenMMLab 1.x import beside torch 2.1, for which mmcv 1.x has no build.

The tests' models use few compiled operators, and those of mmcv 2 fit them.
"""

import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

import numpy

# mmgeneration's release lacks one of its own folders.
ABSENT = "mmcv._ext", "lanms", "mmgen.models.architectures.stylegan.ada"


def missing(*_, **__):
    raise NotImplementedError("the tests have no such operator")


class StandIns(MetaPathFinder, Loader):
    def find_spec(self, name, path, target=None):
        is_absent = name.startswith(ABSENT)
        return ModuleSpec(name, self, is_package=True) if is_absent else None

    def exec_module(self, module):
        real = None
        if module.__name__ == "mmcv._ext":
            folders = [str(Path(folder, "mmcv")) for folder in sys.path if folder]
            spec = PathFinder.find_spec("_ext", folders)
            real = spec.loader.create_module(spec)
        module.__getattr__ = lambda name: (
            getattr(real or sys, name, None)
            or (getattr(sys, name) if name.startswith("__") else missing)
        )


sys.meta_path.append(StandIns())
vars(numpy).update(int=int, float=float)
