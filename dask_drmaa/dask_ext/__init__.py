"""Our subclasses of Dask's Scheduler, Worker, Nanny, Client and Cluster, and their connections.

No other package uses a private member of Dask. ``internals`` lists those that this one relies on.
"""
