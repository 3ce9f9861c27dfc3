"""HTCondor, which is reached through its commands and has no jobs of several nodes."""

from ..system import BatchSystem, Variables
from .dialect import HTCondor
from .session import HTCondorSession

SYSTEM = BatchSystem(
    name="htcondor",
    title="HTCondor",
    dialect=HTCondor,
    session=HTCondorSession,
    command="condor_q",
    variables=Variables(in_job="_CONDOR_JOB_AD", site=("CONDOR_CONFIG",)),
)
