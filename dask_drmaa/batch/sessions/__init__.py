"""Sessions act on a batch system. They live in the keeper."""

BACKENDS = ("drmaa", "slurm", "htcondor", "local")
