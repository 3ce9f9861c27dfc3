"""Turn a job's spec into all that a submission needs, in one batch system's words."""

import hashlib
import json
import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from shlex import quote
from typing import Any

import dask.config

from ..backends.dialect import Dialect
from ..backends.launchers import Launcher
from ..backends.options import NativeRequest
from ..backends.requests import DRMAA_INDEX, NATIVE_ARGUMENTS, Submission
from ..config import defaults, template, worker_args
from ..config.job import JobSpec
from ..config.places import Place
from ..dask_ext import internals
from ..errors import SubmissionError
from ..state.jobs import JobArray
from ..utils import modules
from . import script
from .files import ClusterFiles, JobLogs

#: These work only if they are set when Python starts. Each Dask thread has a core, so libraries
#: get no further threads; that is Dask's default for them, too.
_BEFORE_PYTHON = {"PYTHONUNBUFFERED": "1", "PYTHONHASHSEED": "6640"}


@dataclass(frozen=True)
class PreparedJob:
    """All that is needed to submit jobs of one description."""

    script: str
    #: The script that a launcher starts on each node, if the job uses one.
    node_script: str
    #: The path of the user's own program, or else of the job script.
    program: str
    #: Files for the private directory. Names follow from contents, so equal jobs share files.
    files: Mapping[str, bytes]
    array: JobArray
    request: NativeRequest
    warnings: tuple[str, ...]
    #: All of a ``Submission`` but its count and tag.
    _submission: Submission

    def submission(self, count: int, tag: str) -> Submission:
        """Return a submission of ``count`` such jobs, or of one at most if it is not an array."""
        count = count if self._submission.is_array else min(count, 1)
        return replace(self._submission, count=count, tag=tag)


class JobBuilder:
    """Prepares the jobs of one cluster, for one site."""

    def __init__(self, dialect: Dialect, files: ClusterFiles, credentials: dict[str, Any]) -> None:
        self.dialect, self.files = dialect, files
        #: Where workers find the scheduler. Until it listens, building serves only as a check.
        self.address = ""
        #: Whether a job reads that address from a file, so that it can be queued for one scheduler
        #: and start for the next.
        self.jobs_follow_scheduler = files.has_moving_scheduler and not dialect.transfers_files
        #: The keys of those ``Dialect.extras`` that the site has refused.
        self.refused_extras: frozenset[str] = frozenset()
        self._credentials = credentials
        self.logs = JobLogs(dialect, files)
        self._first_config = defaults.snapshot()
        self._defaults = {
            "jobName": "dask",
            "workingDirectory": os.getcwd(),
            **self.logs.attributes(),
        }

    def describe(self, spec: JobSpec, place: Place | None) -> str:
        """Return the job script, headed by the request as the batch system and DRMAA spell it."""
        job = self.build(spec, place=place)
        first, rest = job.script.split("\n", 1)
        submission = job.submission(1, "")
        attributes = [f"{name}: {value!r}" for name, value in submission.attributes.items()]
        head = [
            first,
            *self.dialect.header(submission),
            "",
            *(f"# {note}" for note in (*self.dialect.remarks, *attributes)),
        ]
        if job.node_script:
            rest += f"\n# The launcher runs this second script on each node.\n{job.node_script}"
        index = self.dialect.log_index
        return "\n".join([*(line.replace(DRMAA_INDEX, index) for line in head), "", rest])

    def build(
        self, spec: JobSpec, service: Sequence[str] = (), place: Place | None = None
    ) -> PreparedJob:
        """Prepare a job, without writing any file. Raise ``ValueError`` if the site cannot run it.

        ``service`` is a scheduler's command, to run instead of workers. ``place`` is the job's
        share of an allocation.
        """
        request = self.dialect.translate(spec.request, self.refused_extras)
        warnings = (*request.warnings, *spec.warnings(request.walltime))
        spec = spec.at(place) if place else spec
        attributes = {**self._defaults, **spec.attributes, **self._native_attributes(request)}
        command = attributes.pop("submitCommand", ())
        attributes.pop("cancelCommand", None)
        self.dialect.check_submit_command(command)
        self.dialect.check_name(attributes["jobName"])
        directory = attributes["workingDirectory"]
        is_array = self.dialect.uses_arrays(spec)
        logs, redirects = self.logs.place(attributes, is_array)

        settings = dask.config.merge(self._first_config, defaults.snapshot(), self._credentials)
        program = spec.script or attributes.get("remoteCommand", "")
        same_python = not program and spec.python == (sys.executable,)
        settings["drmaa-job"] = _for_node(spec, settings, same_python)
        settings["drmaa-job"]["share-with"] = self.files.share_with
        spec = replace(spec, env=settings["drmaa-job"]["env"], attributes=attributes)
        files: dict[str, bytes] = {}
        if service:
            run = script.service(service)
        elif program:
            program, run = self._own_program(spec, program, settings, files)
        else:
            # Beside these two keywords, memory= is only what the workers use, as in dask-jobqueue.
            replaced = request.memory and not (spec.job_mem or spec.resource_spec)
            stated = None if replaced else spec.memory
            memory = min(filter(None, (stated, request.memory or spec.job_mem)), default=0)
            name = _add(files, "settings.json", json.dumps(settings).encode())
            launcher, address = self._launcher(spec), self._address_in_bash()
            run = script.our_workers(spec, self.dialect, launcher, address, memory, name)
        if self.jobs_follow_scheduler:
            run = [*script.wait_for_address(), *run]
        private = None if self.dialect.transfers_files else str(self.files.private)
        link = self.logs.of_job[2] if private and 2 not in redirects else ""
        job_id = self.dialect.job_id if is_array else self.dialect.plain_job_id
        opening = [
            *script.heading(job_id, private),
            *script.open_logs(redirects, self.files, logs, link),
        ]
        body, node_text = script.body(spec, bool(private), run), ""
        if spec.place or spec.nodes > 1:
            node_logs = logs if spec.place else self.logs.of_node
            body, node_text = self._launching(spec, body, node_logs, files)
        text = script.whole(spec, self._launcher(spec), opening, body)
        encoded = os.fsencode(text)
        self.dialect.check_script(encoded)

        path = str(self.files.private / _add(files, "job.sh", encoded))
        attributes.update(
            remoteCommand="/bin/bash",
            args=[path],
            nativeSpecification=request.native,
            workingDirectory=directory if self.dialect.takes_path(directory) else "/",
        )
        attributes[NATIVE_ARGUMENTS] = request.arguments
        array = JobArray(
            workers=spec.workers,
            walltime=request.walltime,
            stdout=logs[1],
            stderr=logs[2],
            stderr_link=link,
            nodes=spec.nodes,
            size=spec.booked,
            memory=request.memory or spec.request.memory,
            node_log=self.logs.of_node[2] if spec.nodes > 1 else "",
            place=place,
            id_format=self.dialect.id_format,
        )
        paths = (str(self.files.private / name) for name in files)
        submission = Submission(
            attributes,
            count=1,
            tag="",
            inputs=tuple(other for other in paths if other != path),
            is_array=is_array,
            directives=request.options,
            shows_tag=self.dialect.tag_flag not in self.refused_extras,
            command=command,
        )
        return PreparedJob(
            text, node_text, program or path, files, array, request, warnings, submission
        )

    def _native_attributes(self, request: NativeRequest) -> dict[str, Any]:
        """Return the attributes that the user has given as native options, checked.

        A relative directory starts from the one in which the cluster was made.
        """
        given = dict(request.attributes)
        if not (directory := given.get("workingDirectory", "/")).startswith(("/", "~", "$")):
            given["workingDirectory"] = os.path.join(self._defaults["workingDirectory"], directory)
        return template.checked(given)

    def leave_out_refused(self, request: NativeRequest, error: SubmissionError) -> list[str]:
        """Leave out of later jobs the request's extras that ``error`` names, and return those."""
        if error.retryable:
            return []
        patterns = self.dialect.extras
        named = [it for it in request.extras if re.search(patterns[it], error.summary, re.I)]
        self.refused_extras = self.refused_extras.union(named)
        return named

    def _address_in_bash(self) -> str:
        return script.READ_ADDRESS if self.jobs_follow_scheduler else quote(self.address)

    def _launcher(self, spec: JobSpec) -> Launcher:
        """Return the launcher of the allocation that the job runs in, or else of the dialect."""
        return spec.place.launcher if spec.place else self.dialect.launcher

    def _launching(
        self, spec: JobSpec, body: list[str], logs: dict[int, str], files: dict[str, bytes]
    ) -> tuple[list[str], str]:
        """Put ``body`` in a script for each node. Return the lines that launch it, and its text."""
        launcher = self._launcher(spec)
        lacking = spec.place and not launcher.passes_environment
        variables = _add(files, "environment.sh", script.environment()) if lacking else ""
        opening = script.node_opening(launcher, self.files, logs, spec.place, variables)
        text = script.whole(spec, launcher, opening, body)
        name = _add(files, "node.sh", os.fsencode(text))
        if spec.place:
            return script.on_one_node(spec.place, name, logs[2]), text
        return script.on_every_node(launcher, spec.nodes, name, logs[2]), text

    def _own_program(
        self, spec: JobSpec, path: str, settings: dict[str, Any], files: dict[str, bytes]
    ) -> tuple[str, list[str]]:
        """Return the path of the user's program as the job sees it, and the lines that run it."""
        # The preload tells the scheduler which job a worker is in, whatever its name.
        worker = {**worker_args.with_our_preload(), "resources": dict(spec.resources)}
        worker["daemon"] = dask.config.get("distributed.worker.daemon", False, settings)
        settings = dask.config.merge(settings, {"distributed": {"worker": worker}})
        name = _add(files, "settings.json", json.dumps(settings).encode())
        files["dask"] = script.wrapper(spec.python, "dask")
        files["dask-worker"] = script.wrapper(spec.python, "distributed.cli.dask_worker")
        program = quote(path)
        if spec.script:
            copy = _add(files, "script", self.files.read_script(path))
            path, program = str(self.files.private / copy), f'"$drmaa_private/{copy}"'
        address = self._address_in_bash()
        return path, script.own_program(program, address, name, spec.worker_extra_args)


def _for_node(spec: JobSpec, settings: dict[str, Any], same_python: bool) -> dict[str, Any]:
    """Return the settings that a job takes from the driver, beyond Dask's own."""
    env = _dask_environment(settings)
    if same_python and (directories := os.environ.get("PYTHONPATH")):  # for tasks' subprocesses too
        env["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, directories.split(os.pathsep)))
    # A PYTHONPATH in env= comes before the driver's directories.
    first, last = modules.search_path(same_python)
    given = list(filter(None, spec.env.get("PYTHONPATH", "").split(os.pathsep)))
    return {
        "env": {**env, **spec.env},
        "path": [given + first, last],
        "task-timeout": spec.task_timeout,
        "versions": internals.installed_versions(),
    }


def _dask_environment(settings: dict[str, Any]) -> dict[str, str]:
    """Return the variables that must be set before a worker's Python starts."""
    key = "distributed.nanny.pre-spawn-environ"
    variables = {**_BEFORE_PYTHON, **dask.config.get(key), **dask.config.get(key, {}, settings)}
    return {name: str(value) for name, value in variables.items() if value is not None}


def _add(files: dict[str, bytes], name: str, content: bytes) -> str:
    """Add a file under a name that starts with the hash of its content, and return that name."""
    name = f"{hashlib.sha256(content).hexdigest()[:10]}-{name}"
    files[name] = content
    return name


def refused_extras_warning(extras: Sequence[str], error: SubmissionError) -> str:
    return (
        f"This site refuses {' and '.join(extras)}, which dask_drmaa adds by itself. The jobs are "
        f"submitted without that. {error.summary}"
    )
