"""The code that runs inside a job, on each of its nodes.

``main`` is the entry point, ``servers`` runs the nannies, and ``preload`` sets up each worker.
"""
