"""What is asked of a batch system, and what is known of the site that is asked."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from ..utils import atomic, checks, units

#: The key under which a template holds ``NativeRequest.arguments``. It is not a DRMAA attribute.
NATIVE_ARGUMENTS = "nativeArguments"
#: What DRMAA replaces with a job's index in a log path.
DRMAA_INDEX = "$drmaa_incr_ph$"
#: Far more than any job or node has. A script for more would take minutes to write.
_MOST_NODES, MOST_CORES, _MOST_GPUS = 100_000, 100_000, 1_000


@dataclass(frozen=True)
class Site:
    """What a session found out about its batch system."""

    backend: str
    dialect: str
    #: The batch system's name and version.
    system: str = ""
    #: The path of libdrmaa, if that is used.
    library: str = ""
    #: A warning for the user about how the backend was chosen.
    warning: str = ""
    #: Whether one poll lists all of a cluster's jobs, including those whose ids were lost.
    searchable: bool = False
    #: The most seconds that we expect between SIGTERM and SIGKILL.
    grace: float = 30
    #: What the session read of the site's configuration. Only the system's own dialect uses it.
    config: Any = None


@dataclass
class ClusterTag:
    """How to tell a cluster's jobs from the user's other jobs."""

    #: Each submission's tag is this prefix and a number.
    prefix: str
    #: The directory that holds the cluster's job scripts and keys.
    private_directory: Path
    #: The job name of every attempt to submit. Other jobs may have these names too.
    job_names: set[str] = field(default_factory=set)

    def find(self, text: str) -> str:
        """Return the tag of one of the cluster's submissions in ``text``, or ""."""
        match = re.search(rf"{self.prefix}\d+", text)
        return match[0] if match else ""


@dataclass(frozen=True)
class JobRequest:
    """The keywords that a batch system gets to see. Sizes are bytes and times are seconds."""

    nodes: Annotated[int, checks.between(1, _MOST_NODES)] = 1
    #: ``cores``, ``processes``, ``memory`` and ``gpus`` are for each node.
    cores: Annotated[int, checks.between(1, MOST_CORES)] = 1
    processes: Annotated[int, checks.between(1, MOST_CORES)] = 1
    memory: Annotated[int | None, units.size] = None
    walltime: Annotated[float | None, units.duration] = None
    gpus: Annotated[int, checks.between(0, _MOST_GPUS)] = 0
    queue: Annotated[str | None, checks.word] = None
    account: Annotated[str | None, checks.word] = None
    project: Annotated[str | None, checks.word] = None
    resource_spec: Annotated[str | None, checks.argument] = None
    job_extra_directives: Annotated[tuple[str, ...], checks.directives] = ()
    job_directives_skip: Annotated[tuple[str, ...], checks.lines] = ()
    job_arrays: Annotated[bool, checks.flag] = True
    parallel_environment: Annotated[str | None, checks.word] = None
    memory_resource: Annotated[str | None, checks.name] = None
    gpu_resource: Annotated[str | None, checks.name] = None
    #: This is no keyword. It holds ``nativeSpecification`` of the template and of any override.
    native_specifications: tuple[str, ...] = ()

    @property
    def option_sources(self) -> list[Sequence[str]]:
        """The lines of the user's native options, for each of their sources. The last one wins."""
        resources = [f"-l {self.resource_spec}"] if self.resource_spec else []
        natives = ([text] for text in self.native_specifications)
        return [resources, self.job_extra_directives, *natives]

    @property
    def account_or_project(self) -> str | None:
        """Whom to charge, on a batch system that has only one option for that."""
        if self.account and self.project and self.account != self.project:
            raise ValueError(
                f"Bad project={self.project!r}: this batch system charges one account, and "
                f"account={self.account!r} names another. Set one of them to None."
            )
        return self.account or self.project

    def skips(self, option: str) -> bool:
        """Return whether ``job_directives_skip`` drops this generated option."""
        return any(text and text in option for text in self.job_directives_skip)


@dataclass(frozen=True)
class Submission:
    """One job array, or one plain job."""

    #: DRMAA's attributes, and ``NATIVE_ARGUMENTS``. The command is bash, with the job script.
    template: Mapping[str, Any]
    count: int
    #: Marks these jobs in the queue, so that they can be found without their ids.
    tag: str
    #: The files that the script reads, for batch systems that transfer files to the node.
    inputs: tuple[str, ...] = ()
    is_array: bool = True
    #: The native options, one for each line of a script's header.
    directives: tuple[str, ...] = ()
    #: False if the site has refused the option that holds the tag.
    shows_tag: bool = True
    #: The user's own submit command, if there is one. It gets a script that holds the request.
    command: tuple[str, ...] = ()

    @property
    def attributes(self) -> dict[str, Any]:
        """The DRMAA attributes, among which the native options are one string."""
        return {name: value for name, value in self.template.items() if name != NATIVE_ARGUMENTS}

    @property
    def native_arguments(self) -> Sequence[str]:
        """The native options, as a list of arguments for the submit command."""
        return tuple(self.template[NATIVE_ARGUMENTS])

    @property
    def script(self) -> str:
        return str(self.template["args"][0])

    @property
    def held(self) -> bool:
        return self.template.get("jobSubmissionState") == "drmaa_hold"

    def write_file(self, text: str) -> Path:
        """Write a file for the submit command beside the job script, and return its path."""
        path = Path(self.script).with_name(f"{self.tag}.submit")
        atomic.write(path, os.fsencode(text))
        return path

    def log_path(self, attribute: str, index: str) -> str:
        """Turn a DRMAA log path into a plain one, with ``index`` for the job's index."""
        path: str = self.template["outputPath" if self.template.get("joinFiles") else attribute]
        return path.partition(":")[2].replace(DRMAA_INDEX, index)


def spare_address_space(processes: int) -> int:
    """Return the bytes that a job's workers, nanny and fork server reserve without using them."""
    return 512 * units.MiB * (processes + 2)


def share_of(gpus: list[Any], index: int, count: int) -> list[Any]:
    """Return share ``index`` of ``count``. With too few GPUs, several shares get the same."""
    return gpus[index::count] or (gpus and [gpus[index % len(gpus)]])
