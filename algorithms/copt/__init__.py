"""Imitation learning from a few demonstrations. Importing this package imports nothing else."""
