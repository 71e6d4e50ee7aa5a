"""Benchmarks, which are not installed with the package. Run them from the repository: `python -m benchmarks NAME`.

A module is a benchmark if it has `measure(quick)`, which returns figures whose keys carry their units.
"""
