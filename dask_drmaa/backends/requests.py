"""What is asked of a batch system, and what is known of the site that is asked."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from ..utils import checks, units


@dataclass(frozen=True)
class Site:
    """What a session found out about its batch system."""

    backend: str
    dialect: str
    system: str = ""
    #: Which libdrmaa, if any.
    library: str = ""
    #: Grid Engine's parallel environments that keep a job on one host. None if unknown.
    environments: tuple[str, ...] | None = None
    #: Those in which a job can start tasks on further hosts, each with its ``allocation_rule``.
    wide_environments: Mapping[str, str] = field(default_factory=dict)
    #: Grid Engine's requestable resources, and whether each is consumable: YES, JOB or NO.
    resources: Mapping[str, str] = field(default_factory=dict)
    #: What the user should hear about how the backend was chosen.
    warning: str = ""
    #: Whether one request lists all of a cluster's jobs, also those whose ids it does not know.
    searchable: bool = False
    #: The most seconds that we expect between SIGTERM and SIGKILL.
    grace: float = 30
    #: The bytes that LSF takes a bare number for, where its configuration says.
    memory_unit: int | None = None


@dataclass
class ClusterTag:
    """How to tell a cluster's jobs from the user's other jobs."""

    #: Each submission's tag is this and a number.
    prefix: str
    #: It holds the cluster's job scripts and keys.
    private_directory: Path
    #: Of every attempt to submit. Other jobs may have these names too.
    job_names: set[str] = field(default_factory=set)

    def find(self, text: str) -> str:
        """The submission's tag in ``text``, or nothing."""
        match = re.search(rf"{self.prefix}\d+", text)
        return match[0] if match else ""


@dataclass(frozen=True)
class JobRequest:
    """The keywords that a batch system gets to see. Sizes are bytes and times are seconds."""

    nodes: Annotated[int, checks.positive] = 1
    #: These, and ``gpus``, are for each node.
    cores: Annotated[int, checks.positive] = 1
    processes: Annotated[int, checks.positive] = 1
    memory: Annotated[int | None, units.size] = None
    walltime: Annotated[float | None, units.duration] = None
    gpus: Annotated[int, checks.count] = 0
    queue: Annotated[str | None, checks.word] = None
    account: Annotated[str | None, checks.word] = None
    project: Annotated[str | None, checks.word] = None
    job_extra_directives: Annotated[tuple[str, ...], checks.directives] = ()
    job_directives_skip: Annotated[tuple[str, ...], checks.lines] = ()
    job_arrays: Annotated[bool, checks.flag] = True
    parallel_environment: Annotated[str | None, checks.word] = None
    memory_resource: Annotated[str | None, checks.name] = None
    gpu_resource: Annotated[str | None, checks.name] = None

    @property
    def account_or_project(self) -> str | None:
        return self.account or self.project

    def skips(self, option: str) -> bool:
        return any(text and text in option for text in self.job_directives_skip)


@dataclass(frozen=True)
class Submission:
    """One job array, or one plain job."""

    #: DRMAA template attributes. The command is always a shell, and its argument our script.
    template: Mapping[str, Any]
    count: int
    #: Marks these jobs in the queue, so that they can be found without their ids.
    tag: str
    #: What the script reads, for batch systems that carry files to the node.
    inputs: tuple[str, ...] = ()
    is_array: bool = True

    @property
    def script(self) -> str:
        return str(self.template["args"][0])

    @property
    def held(self) -> bool:
        return self.template.get("jobSubmissionState") == "drmaa_hold"

    def log_path(self, attribute: str, index: str) -> str:
        """A DRMAA log path as a plain one, with ``index`` instead of the task's number."""
        path: str = self.template["outputPath" if self.template.get("joinFiles") else attribute]
        return path.partition(":")[2].replace("$drmaa_incr_ph$", index)


def spare_address_space(processes: int) -> int:
    """Bytes that a job's workers, their nanny and its fork server reserve without using them."""
    return 512 * units.MiB * (processes + 2)


def share_of(gpus: list[Any], index: int, count: int) -> list[Any]:
    """The GPUs of one among ``count`` takers. Where there are too few, they are taken in turn."""
    return gpus[index::count] or (gpus and [gpus[index % len(gpus)]])
