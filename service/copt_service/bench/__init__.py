"""Benchmarks. Each module has `measure(quick)`, which returns figures whose keys carry their units."""

USUAL = ("updates", "service", "runners")
ALL = (*USUAL, "stacks", "envs", "demos", "report", "theory", "sweep", "memory")
