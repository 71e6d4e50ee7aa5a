"""The time to a score of 0.9, ours beside that of GAIL and SQIL from the `imitation` library. See docs/peers.md."""
