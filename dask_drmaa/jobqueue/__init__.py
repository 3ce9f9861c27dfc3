"""dask-jobqueue's clusters, with its keywords, defaults and configuration."""

from .core import JobQueueCluster as JobQueueCluster
from .core import missing_name as __getattr__  # noqa: F401
from .htcondor import HTCondorCluster
from .lsf import LSFCluster
from .pbs import PBSCluster
from .sge import SGECluster
from .slurm import SLURMCluster

__all__ = ["HTCondorCluster", "LSFCluster", "PBSCluster", "SGECluster", "SLURMCluster"]
