"""Which jobs are wanted, which exist, and what to do about the difference.

Nothing here does I/O or reads a clock. The controller reports what has happened, passes the
monotonic time as ``now``, and asks what to do next. It makes all changes on its event loop.

A cluster has pools, a pool has job sets, and a job set has jobs. Each term is defined in the module
that introduces it, so read them in this order:

- ``jobs``: one job and its life. Defines departure, successor, surplus, kind and wave.
- ``job_set``: which jobs to submit, drain and terminate. Defines job set, wanted, target and cap.
- ``evidence`` and ``workers``: what a poll of the batch system, or a worker, says about a job.
- ``retries``: when to submit again after a failure. Defines streak and pause.
- ``walltime``: when a job hands over before its time limit. Defines margin.
- ``pool`` and ``cluster``: the job sets together, and the limits that they share.
- ``idleness``, ``policy`` and ``adaptation``: fewer or more jobs, depending on the tasks.
- ``events`` and ``meter``: what the user is told, and what the jobs have cost.
"""
