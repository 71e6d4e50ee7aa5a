"""Demonstrations: reading them from many formats, storing them, and checking them against a simulator."""
