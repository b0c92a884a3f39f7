"""The data-parallel wrapper. `replica` runs a phase on this rank's shards."""
