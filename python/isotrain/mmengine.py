"""A runner for OpenMMLab 2.0's own tools: set `runner_type = "isotrain.mmengine.Runner"`.

This module needs mmengine, which `import isotrain` does not.
"""

from ._openmmlab.v2.runner import Runner

Runner.__module__ = __name__
__all__ = ["Runner"]
