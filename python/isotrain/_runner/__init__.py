"""The runner: its arguments, its hooks, and in `loop` the training loop."""
