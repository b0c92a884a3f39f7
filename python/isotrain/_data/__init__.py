"""Data sets, the loader and its workers, and batches on their way to a device."""
