"""What differs between batch systems in the words of a request. Pure."""

import os
import re
from collections.abc import Mapping

from ..errors import LibraryLoadError
from .dialect import Dialect, Local
from .gridengine.dialect import GridEngine
from .htcondor.dialect import HTCondor
from .lsf.dialect import LSF
from .pbs.dialect import PBSPro, Torque
from .requests import Site
from .slurm.dialect import NATIVE, OF_SBATCH, Slurm

DIALECTS: dict[str, type[Dialect]] = {
    "gridengine": GridEngine,
    "slurm": Slurm,
    "lsf": LSF,
    "pbspro": PBSPro,
    "torque": Torque,
    "htcondor": HTCondor,
    "local": Local,
}


def backend_names() -> list[str]:
    """Return the values that ``backend=`` takes, apart from "auto"."""
    return list(BACKENDS)


def drmaa_dialect_names() -> list[str]:
    """Return the values that ``dialect=`` takes."""
    return [name for name, dialect in DIALECTS.items() if dialect.drms_info]


def dialect_for(site: Site) -> Dialect:
    return DIALECTS[site.dialect](site)


def foreign_options() -> tuple[dict[str, str], dict[str, str]]:
    """Return options of submit commands that users try as keywords, for hints in errors.

    The first dict gives our keyword for an option. The second has the options without one, each
    as the submit command spells it.
    """
    return OF_SBATCH, NATIVE


def recognise(system: str) -> str:
    """The dialect for a libdrmaa that calls its batch system ``system``."""
    for name, dialect in DIALECTS.items():
        if dialect.drms_info and re.match(dialect.drms_info, system):
            return name
    names = ", ".join(repr(name) for name, dialect in DIALECTS.items() if dialect.drms_info)
    raise LibraryLoadError(
        f"This libdrmaa calls its batch system {system!r}, which is not one that we recognise. "
        f"Say whose options it takes with dialect=, one of {names}."
    )


#: In the order in which ``backend="auto"`` tries them, each with a command that shows its system.
BATCH_BACKENDS = {
    "drmaa": "",
    "slurm": "scontrol",
    "htcondor": "condor_q",
    "pbs": "pbsnodes",
    "lsf": "bjobs",
}
BACKENDS = (*BATCH_BACKENDS, "allocation", "local")


_JOB_MARKS = ("SLURM_JOB_ID", "SGE_JOB_SPOOL_DIR", "PBS_JOBID", "LSB_JOBID", "_CONDOR_JOB_AD")


_OF_SITE = ("SGE_ROOT", "SGE_CELL", "SGE_QMASTER_PORT", "SGE_EXECD_PORT", "SLURM_CONF",
            "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SBATCH_CLUSTERS", "PBS_CONF_FILE", "PBS_SERVER",
            "PBS_DEFAULT", "LSF_ENVDIR", "LSF_BINDIR", "LSF_LIBDIR", "LSF_SERVERDIR",
            "CONDOR_CONFIG", "DRMAA_LIBRARY_PATH", "PATH", "LD_LIBRARY_PATH")  # fmt: skip


def in_a_job(environ: Mapping[str, str]) -> bool:
    return any(mark in environ for mark in _JOB_MARKS)


def site_environment() -> dict[str, str]:
    """What another process needs to reach the same batch system as this one."""
    return {name: os.environ[name] for name in _OF_SITE if name in os.environ}
