"""What differs between batch systems in the words of a request. Pure."""

import re

from ...errors import LibraryLoadError
from .base import Dialect, Local
from .gridengine import GridEngine
from .htcondor import HTCondor
from .lsf import LSF
from .pbs import PBSPro, Torque
from .slurm import Slurm

__all__ = ["DIALECTS", "Dialect", "recognise"]

DIALECTS: dict[str, type[Dialect]] = {
    "gridengine": GridEngine,
    "slurm": Slurm,
    "lsf": LSF,
    "pbspro": PBSPro,
    "torque": Torque,
    "htcondor": HTCondor,
    "local": Local,
}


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
