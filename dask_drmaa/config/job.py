"""The one description of a job, resolved from its keywords and the cluster's template."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ..backends.jobs import Size
from ..backends.requests import JobRequest
from ..utils import checks
from . import template, worker_args
from .options import JobOptions
from .places import Place

#: The Dask resources that a task asks for.
Needs = tuple[tuple[str, float], ...]


@dataclass(frozen=True)
class JobSpec(JobOptions):
    """Each keyword here also holds what the template and the worker arguments add to it."""

    #: Of each worker.
    threads: int = 1
    #: Where in an allocation it runs.
    place: Place | None = None

    def at(self, place: Place) -> "JobSpec":
        """One job, with no more than that place has."""
        gpus = place.gpus[: self.gpus]
        return replace(
            self,
            place=place._replace(gpus=gpus),
            job_arrays=False,
            threads=min(self.threads, max(1, place.cores // self.processes)),
            memory=min(filter(None, [self.memory, place.memory]), default=None),
            gpus=len(gpus),
        )

    @property
    def request(self) -> JobRequest:
        """What to ask the batch system for, which need not be what the workers use."""
        cores, memory = self.job_cpu or self.cores, self.job_mem or self.memory
        return replace(self, cores=cores, memory=memory, processes=min(self.processes, cores))

    @property
    def workers(self) -> int:
        return self.nodes * self.processes

    @property
    def booked(self) -> Size:
        cores = self.place.cores if self.place else self.request.cores
        return Size(self.nodes * cores, self.nodes * self.gpus)

    @property
    def specialised(self) -> bool:
        """Such jobs are not started for tasks that could run anywhere."""
        return bool(self.gpus or self.resources)

    @cached_property
    def kind(self) -> int:
        """The same for two specs of which one works if the other does."""
        return hash(repr(self))

    def warnings(self, walltime: float | None) -> Iterator[str]:
        """Warnings of what is allowed, but is hardly meant."""
        threads = self.threads * self.processes
        if threads > self.request.cores:
            fewer = "Raise cores=, or leave out --nthreads."
            yield (
                f"Each job runs {threads} threads on the {self.request.cores} core(s) that it "
                f"reserves. {fewer if threads > self.cores else 'Reserve more, or run fewer.'}"
            )
        elif self.cores % self.processes and self.threads == self.cores // self.processes:
            yield (
                f"Each job uses only {threads} of its {self.cores} cores, since processes="
                f"{self.processes} does not divide them. Choose numbers that do."
            )
        if walltime and worker_args.take(self.worker_extra_args, "--lifetime")[0]:
            yield (
                "--lifetime interrupts running tasks. Leave it out: jobs are replaced before "
                "their walltime, and hand over their work."
            )

    def slots(self, needs: Needs) -> int:
        """How many tasks with these needs one job runs at a time."""
        if any(name not in self.resources for name, _ in needs):
            return 0
        fits = [math.floor(self.resources[name] / amount) for name, amount in needs if amount > 0]
        return self.workers * min([self.threads, *fits])

    def size(self, unit: str) -> int:
        """How many workers, jobs, cores or bytes of memory one job is."""
        of_node = {"workers": self.processes, "cores": self.cores, "memory": self.memory}
        if (size := of_node.get(unit, 1)) is None:
            raise ValueError("To scale by memory, say how much one job has, with memory=.")
        return 1 if unit == "jobs" else self.nodes * size


def resolve(options: JobOptions, stored: Mapping[str, Any]) -> JobSpec:
    """Where a keyword and a template attribute say the same thing, the attribute wins."""
    attributes = template.combined(template.checked(stored), options.attributes)
    args, native = attributes.pop("args"), attributes.pop("nativeSpecification")
    resource_spec = [f"-l {options.resource_spec}"] if options.resource_spec else []
    merged = {
        "env": {**options.env, **attributes.pop("jobEnvironment", {})},
        "job_extra_directives": (*resource_spec, *options.job_extra_directives, native),
        "script": None if "remoteCommand" in attributes else options.script,
        "attributes": attributes,
    }
    if options.script or "remoteCommand" in attributes:
        merged |= _for_own_program(options, args)
    else:
        merged |= _for_workers(options, args and checks.one("args", args, worker_args.check))
    return JobSpec(**{**vars(options), **merged})


def _for_workers(options: JobOptions, args: Sequence[str]) -> dict[str, Any]:
    """Take threads and resources out of the arguments. Resources from every source add up."""
    threads, arguments = worker_args.take((*options.worker_extra_args, *args), "--nthreads")
    resources, arguments = worker_args.take(arguments, "--resources")
    return {
        "threads": int(threads[-1] if threads else 0) or options.cores // options.processes,
        "resources": {**options.resources, **worker_args.read_resources(*resources)},
        "worker_extra_args": tuple(arguments),
    }


def _for_own_program(options: JobOptions, args: Sequence[str]) -> dict[str, Any]:
    """The user's program gets its arguments as they are, and may pass them to ``dask worker``."""
    arguments, fields = (*options.worker_extra_args, *args), _for_workers(options, ())
    with contextlib.suppress(ValueError):  # its flags need not mean what Dask's do
        fields = _for_workers(options, args)
        given, _ = worker_args.take(arguments, "--resources")
        if given and worker_args.read_resources(given[-1]) != fields["resources"]:
            # dask worker heeds only the last of these.
            arguments += ("--resources", worker_args.write_resources(fields["resources"]))
    return {**fields, "worker_extra_args": arguments}
