"""Trains OpenMMLab's configs. Upstream builds the parts, and the engine runs the loop.

`v2` serves mmengine and `v1` serves mmcv's runner. Only they import upstream's packages. Each has a
subclass of upstream's runner, which is what hooks see, and a subclass of `run.ConfigRun`, which
drives it. `__main__` is what `isotrain train CONFIG.py` starts.
"""
