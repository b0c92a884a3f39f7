"""The PyTorch side of the benchmarks. Each module runs under torchrun and prints JSON lines."""
