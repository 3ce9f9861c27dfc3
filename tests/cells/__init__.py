"""Private, real batch systems for tests and benchmarks."""

from .base import wait_until
from .gridengine import GridEngine, TwoHostGridEngine
from .htcondor import HTCondor
from .local import Local
from .pbs import PBS, TwoHostPBS
from .slurm import Slurm
from .toy import Toy

__all__ = [
    "PBS",
    "GridEngine",
    "HTCondor",
    "Local",
    "Slurm",
    "Toy",
    "TwoHostGridEngine",
    "TwoHostPBS",
    "wait_until",
]
