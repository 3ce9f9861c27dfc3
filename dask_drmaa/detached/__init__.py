"""Detached clusters: a controller in a process or job of its own, found by its name."""
