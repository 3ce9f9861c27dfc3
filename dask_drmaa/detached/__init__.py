"""Detached clusters, which outlive the process that started them and are found by name.

A *service* is a process that runs a cluster's controller and scheduler, possibly in a job.
A *handle* is a ``DRMAACluster`` in another process, whose controller is a ``RemoteController``.
A *record* is the file in which a service says where it runs, and how to find its jobs.
"""
