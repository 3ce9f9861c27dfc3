"""Everything that depends on the batch system. Nothing here imports Dask.

Each batch system has a package of its own, which describes it in one ``system.BatchSystem``.
All other code finds that description through ``registry``.
"""
