"""Private, real batch systems for tests and benchmarks."""

from .base import wait_until
from .gridengine import GridEngine
from .htcondor import HTCondor
from .local import Local
from .pbs import PBS
from .slurm import Slurm

__all__ = ["PBS", "GridEngine", "HTCondor", "Local", "Slurm", "wait_until"]
