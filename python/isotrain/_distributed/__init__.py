"""This process as a rank, and collectives on tensors."""
