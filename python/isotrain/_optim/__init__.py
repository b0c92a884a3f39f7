"""Optimizers: isotrain's own, torch's, and the updates that a step makes with them."""
