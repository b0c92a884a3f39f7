"""OpenMMLab 1.x: the runner of mmcv 1, and the packages that are built on it."""
