"""The one description of a job, resolved from its keywords and the cluster's template."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ..backends.jobs import Size
from ..backends.requests import JobRequest
from ..utils import annotations, checks, units
from ..utils.output import counted
from . import template, worker_args
from .options import JobOptions
from .places import Place

#: The Dask resources that a task asks for, and any ``task_duration``, as names and amounts.
Needs = tuple[tuple[str, float], ...]


@dataclass(frozen=True)
class JobSpec(JobOptions):
    """A job as it is submitted: its keywords, with the template and worker arguments merged in."""

    #: The number of threads of each worker.
    threads: int = 1
    #: With ``backend="allocation"``, the part of a node on which the job runs.
    place: Place | None = None

    def at(self, place: Place) -> "JobSpec":
        """Return the spec of a single job at ``place``, cut down to what the place has."""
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
        """The request to the batch system, which may differ from what the workers use."""
        cores, memory = self.job_cpu or self.cores, self.job_mem or self.memory
        return replace(self, cores=cores, memory=memory, processes=min(self.processes, cores))

    @property
    def workers(self) -> int:
        """The number of workers in one job."""
        return self.nodes * self.processes

    @property
    def booked(self) -> Size:
        """The cores and GPUs that one job reserves, on all its nodes together."""
        cores = self.place.cores if self.place else self.request.cores
        return Size(self.nodes * cores, self.nodes * self.gpus)

    @property
    def specialised(self) -> bool:
        """Whether the job has GPUs or resources, and so is not started for ordinary tasks."""
        return bool(self.gpus or self.resources)

    @cached_property
    def kind(self) -> int:
        """A hash that two specs share if a job of one works whenever a job of the other does."""
        return hash(repr(self))

    def warnings(self, walltime: float | None) -> Iterator[str]:
        """Yield a warning for each setting that is allowed but is probably a mistake."""
        threads = self.threads * self.processes
        if threads > self.request.cores:
            fewer = "Raise cores=, or leave out --nthreads."
            yield (
                f"Each job runs {threads} threads on the {counted(self.request.cores, 'core')} "
                "that it reserves. "
                f"{fewer if threads > self.cores else 'Reserve more, or run fewer.'}"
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

    @cached_property
    def worker_memory(self) -> int:
        """The bytes of memory that are asked for one worker, or 0 if that is left to the site."""
        limits, _ = worker_args.take(self.worker_extra_args, "--memory-limit")
        share = (self.memory or 0) // self.processes
        own = units.read_size(limits[-1]) if limits else None
        return own if own and own >= units.MiB else share  # less is a fraction, or no limit

    @cached_property
    def all_resources(self) -> Mapping[str, float]:
        """A worker's Dask resources, with those that it has implicitly."""
        memory = {annotations.MEMORY: self.worker_memory} if self.worker_memory else {}
        return {**memory, **({annotations.ANY_GPU: 0} if self.gpus else {}), **self.resources}

    def slots(self, needs: Needs) -> int:
        """Return how many tasks that need these resources one job can run at a time."""
        asked, have = dict(needs), self.all_resources
        asked.pop(annotations.DURATION, None)
        if not asked.keys() <= have.keys():
            return 0
        fits = [have[name] / amount for name, amount in asked.items() if amount > 0]
        return self.workers * math.floor(min([self.threads, *fits]))

    def size(self, unit: str) -> int:
        """Return the size of one job in "workers", "jobs", "cores" or bytes of "memory"."""
        per_node = {"workers": self.processes, "cores": self.cores, "memory": self.memory}
        if (size := per_node.get(unit, 1)) is None:
            raise ValueError("To scale by memory, say how much one job has, with memory=.")
        return 1 if unit == "jobs" else self.nodes * size


def resolve(options: JobOptions, stored: Mapping[str, Any]) -> JobSpec:
    """Merge a job's options with the cluster's ``stored`` template.

    Where a keyword and a template attribute set the same thing, the attribute wins.
    """
    sources = template.checked(stored), options.attributes
    attributes = template.combined(*sources)
    args = attributes.pop("args")
    del attributes["nativeSpecification"]
    merged = {
        "env": {**options.env, **attributes.pop("jobEnvironment", {})},
        "native_specifications": tuple(it.get("nativeSpecification", "") for it in sources),
        "script": None if "remoteCommand" in attributes else options.script,
        "attributes": attributes,
    }
    if options.script or "remoteCommand" in attributes:
        merged |= _for_own_program(options, args)
    else:
        merged |= _for_workers(options, args and checks.apply_one("args", args, worker_args.check))
    return JobSpec(**{**vars(options), **merged})


def _for_workers(options: JobOptions, args: Sequence[str]) -> dict[str, Any]:
    """Return the spec's fields for a job that runs our workers.

    Threads and resources are taken out of the arguments. Resources from every source add up.
    """
    threads, arguments = worker_args.take((*options.worker_extra_args, *args), "--nthreads")
    resources, arguments = worker_args.take(arguments, "--resources")
    return {
        "threads": int(threads[-1] if threads else 0) or options.cores // options.processes,
        "resources": {**options.resources, **worker_args.read_resources(*resources)},
        "worker_extra_args": tuple(arguments),
    }


def _for_own_program(options: JobOptions, args: Sequence[str]) -> dict[str, Any]:
    """Return the spec's fields for a job that runs the user's program.

    The program gets its arguments unchanged, and may pass them on to ``dask worker``.
    """
    arguments, fields = (*options.worker_extra_args, *args), _for_workers(options, ())
    with contextlib.suppress(ValueError):  # the program's flags may differ from Dask's
        fields = _for_workers(options, args)
        given, _ = worker_args.take(arguments, "--resources")
        if given and worker_args.read_resources(given[-1]) != fields["resources"]:
            # dask worker reads only the last --resources, so that one must hold them all.
            arguments += ("--resources", worker_args.write_resources(fields["resources"]))
    return {**fields, "worker_extra_args": arguments}
