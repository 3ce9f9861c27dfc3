"""Sessions act on a batch system. They live in the keeper."""

#: In the order in which ``backend="auto"`` tries them, each with a command that shows its system.
BATCH_BACKENDS = {
    "drmaa": "",
    "slurm": "scontrol",
    "htcondor": "condor_q",
    "pbs": "pbsnodes",
    "lsf": "bjobs",
}
BACKENDS = (*BATCH_BACKENDS, "allocation", "local")
