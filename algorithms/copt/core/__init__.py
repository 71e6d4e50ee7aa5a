"""The numerical core, on torch alone. Every tensor has a leading axis of runs that are trained as one model."""
