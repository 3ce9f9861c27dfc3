"""The interface between dask_drmaa and one batch system.

To add a batch system, subclass ``Dialect`` (how to write a request) and ``Session`` (how to submit,
poll and cancel), and put both in a ``BatchSystem``. Another package registers that value under its
``name``, in the entry point group ``dask_drmaa.backends``. The keeper imports it too, so its module
should not import Dask.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from ..errors import BatchSystemError
from .dialect import Dialect
from .launchers import Launcher
from .session import CommandSession, Session


class AllocationEndedError(BatchSystemError):
    """The job that this process ran in has ended. Under salloc, a process can outlive its job."""


class Node(NamedTuple):
    """What an allocation was granted on one node."""

    name: str
    cores: int
    #: In bytes, or None if the batch system does not say.
    memory: int | None
    gpus: int
    #: Whether this process runs on the node.
    has_driver: bool
    #: In a heterogeneous job, the number of the component that has the node.
    component: int | None = None


class Allocation(NamedTuple):
    """The batch job that this process runs in."""

    system: str
    job_id: str
    launcher: Launcher
    nodes: list[Node]
    walltime: float | None
    #: When the job started, in seconds since the epoch.
    started: float

    def __str__(self) -> str:
        return f"{self.system} job {self.job_id}"

    @property
    def ends(self) -> float:
        """When the job reaches its time limit, in seconds since the epoch."""
        return self.started + (self.walltime or math.inf)


#: Holds lines of bash that export the ``Variables.job_size`` of an allocation.
JOB_SIZE = "DRMAA_JOB_SIZE"


class Variables(NamedTuple):
    """A batch system's environment variables, by what they mean to us."""

    #: A variable that is set in every job.
    in_job: str = ""
    #: A variable that is set where ``BatchSystem.read_allocation`` can work.
    in_allocation: str = ""
    #: The variables that another process needs in order to reach the same site.
    site: tuple[str, ...] = ()
    #: Matches the variables of an enclosing job, which the jobs that we submit must not inherit.
    not_for_jobs: str = "(?!)"
    #: Those among them that workers keep if they run in the enclosing job itself.
    for_allocation: tuple[str, ...] = ()
    #: Matches those that give the enclosing job's size. Our launcher changes them, and a node's
    #: script sets them back from ``JOB_SIZE``, so that a task sees the job as the driver does.
    job_size: str = "(?!)"
    #: Matches the variables that describe one host or task, which other nodes must not get.
    not_for_nodes: str = "(?!)"
    #: Given the user's environment, returns defaults for the process that holds the session.
    defaults: Callable[[Mapping[str, str]], Mapping[str, str]] = lambda environ: {}


class Library:
    """How to find a batch system's libdrmaa, and how to work around its quirks."""

    #: Matches the start of the library's ``drmsInfo``.
    drms_info: ClassVar[str]
    #: Glob patterns of directories that may hold the library. Each may start with a ``$VARIABLE``.
    directories: ClassVar[tuple[str, ...]] = ()
    #: The session that lists and cancels jobs for the library, if ``command`` is on the PATH.
    commands: ClassVar[type[CommandSession] | None] = None
    command: ClassVar[str] = ""
    #: Variables that the library needs when it works together with that session.
    environment: ClassVar[Mapping[str, str]] = {}
    #: Whether the library can cancel jobs that an earlier DRMAA session submitted.
    cancels_any_job: ClassVar[bool] = True
    #: Matches the errors of a cancellation that mean only that the job had already ended.
    already_ended: ClassVar[str] = "(?!)"
    #: Matches those that can mean the same, but also that the batch system did not answer.
    ambiguous_error: ClassVar[str] = "(?!)"

    def before_loading(self, path: str) -> None:
        """Prepare this process to load the library at ``path``, which may be another system's."""

    def check(self) -> None:
        """Raise ``LibraryLoadError`` if the loaded library must not be used here."""


@dataclass(frozen=True)
class BatchSystem:
    """All that dask_drmaa knows of one batch system."""

    #: The value of ``backend=`` and of ``dialect=``. A session gives it as ``Site.dialect``.
    name: str
    #: The name in messages.
    title: str
    dialect: type[Dialect]
    #: Opens a session. None if the system can be reached only through libdrmaa.
    session: Callable[[], Session] | None = None
    #: The value of ``backend=``, where that is not ``name``.
    backend_name: str = ""
    #: ``backend="auto"`` tries the session if this command is on the PATH, and never without one.
    command: str = ""
    library: Library | None = None
    variables: Variables = field(default_factory=Variables)
    #: Given the environment, reads the job that this process runs in, for ``backend="allocation"``.
    read_allocation: Callable[[Mapping[str, str]], Allocation] | None = None
    #: Whether the session starts its jobs inside the job that this process runs in.
    runs_in_allocation: bool = False
    #: Options of the submit command that users try as keywords, each with the keyword to use.
    keyword_hints: Mapping[str, str] = field(default_factory=dict)
    #: Such options that have no keyword, each as it is written in ``job_extra_directives``.
    directive_hints: Mapping[str, str] = field(default_factory=dict)

    @property
    def backend(self) -> str:
        """The value of ``backend=`` that opens ``session``, or "" if there is no session."""
        return (self.backend_name or self.name) if self.session else ""
