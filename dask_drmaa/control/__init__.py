"""The controller, which owns a cluster's state, and the loops that submit, poll and drain."""
