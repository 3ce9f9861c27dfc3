"""The controller, which owns all state, and the loops that work for it."""
