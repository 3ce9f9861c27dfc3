"""Sessions act on a batch system. They live in the keeper, and import no Dask."""

BACKENDS = ("drmaa", "slurm", "htcondor", "local")
