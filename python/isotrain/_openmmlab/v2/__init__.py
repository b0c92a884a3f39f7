"""OpenMMLab 2.0: mmengine, and the packages that are built on it."""
