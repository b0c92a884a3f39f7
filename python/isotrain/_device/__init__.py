"""Accelerators, each through its own module of torch: `torch.cuda`, `torch.mps`, `torch.npu`."""
