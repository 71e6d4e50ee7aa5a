"""Imitation learning from a few demonstrations. Importing this package imports no other."""

import os

# Read when torch loads. Its threads otherwise spin so long for each other that one more busy process on a small machine
# slows training a hundredfold.
os.environ.setdefault("GOMP_SPINCOUNT", "20000")
