"""Turn a kind of job and the stored template into all that a submission needs."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from shlex import quote
from typing import Any

import dask.config
from distributed import Security

from . import config, script, template, worker_args
from .dialects import Dialect
from .folders import Folders
from .jobs import ID, Batch
from .kinds import Kind

_LOGS = {1: ("outputPath", "out"), 2: ("errorPath", "err")}
_PLACEHOLDERS = {
    r"\$JOB_ID|%A|%J|\$\(Cluster(Id)?\)": f"{ID}array",
    r"\$drmaa_incr_ph\$|\$TASK_ID|%a|%I|\$\(Proc(Id|ess)\)": f"{ID}index",
}
#: These work only if they are set when Python starts. Each Dask thread has a core, so libraries
#: get no further threads; that is Dask's default for them, too.
_BEFORE_PYTHON = {"PYTHONUNBUFFERED": "1", "PYTHONHASHSEED": "6640"}


@dataclass(frozen=True)
class Draft:
    #: What the session is given. Its one argument is the job script.
    template: Mapping[str, Any]
    script: str
    #: The path of the user's own script, or else of ours.
    program: str
    #: For the private folder. A name follows from the content, so equal drafts share files.
    files: Mapping[str, bytes]
    batch: Batch
    warnings: tuple[str, ...]

    def __str__(self) -> str:
        first, rest = self.script.split("\n", 1)
        attributes = "".join(f"# {name}: {value!r}\n" for name, value in self.template.items())
        return f"{first}\n{attributes}{rest}"


class Drafter:
    def __init__(self, dialect: Dialect, folders: Folders, security: Security) -> None:
        self.dialect = dialect
        self.folders = folders
        #: Where workers find the scheduler. Until that listens, drafts serve only as checks.
        self.address = ""
        self._credentials = config.for_workers(security)
        self._first_config = config.snapshot()

    def usual_logs(self) -> dict[str, str]:
        job_id = self.dialect.log_id or "$DRMAA_JOB_ID"
        return {name: f":{self.folders.logs}/worker.{job_id}.{end}" for name, end in _LOGS.values()}

    def draft(self, kind: Kind, stored: Mapping[str, Any]) -> Draft:
        job = kind.options
        defaults = {"jobName": "dask", "workingDirectory": os.getcwd(), **self.usual_logs()}
        attributes = template.combined({**defaults, **template.checked(stored)}, kind.attributes)
        native = [f"-l {job.resource_spec}"] if job.resource_spec else []
        native += [*job.job_extra_directives, attributes["nativeSpecification"]]
        requested = job.as_requested()
        request = self.dialect.request(requested, native)
        memory = min(filter(None, (job.memory, request.memory)), default=None)
        attributes.update(template.checked(request.attributes))
        self.dialect.check_name(attributes["jobName"])
        directory = attributes["workingDirectory"]
        logs, redirects = self._place_logs(attributes)

        settings = dask.config.merge(self._first_config, config.snapshot(), self._credentials)
        env = {**_dask_environment(settings), **job.env, **attributes.pop("jobEnvironment", {})}
        files: dict[str, bytes] = {}
        run = self._command(kind, attributes, memory, {**settings, "job-env": env}, files)
        private = None if self.dialect.transfers_files else str(self.folders.private)
        text = script.Script(
            job, self.dialect.job_id, private, directory, env, redirects, run
        ).text()

        copies = [str(self.folders.private / name) for name in files if name.endswith("-script")]
        theirs = attributes.get("remoteCommand") or "".join(copies)
        attributes.update(
            remoteCommand="/bin/bash",
            args=[str(self.folders.private / _add(files, "job.sh", os.fsencode(text)))],
            nativeSpecification=request.native,
            workingDirectory=directory if self._is_plain(directory) else "/",
        )
        warnings = request.warnings
        if job.threads * job.processes > requested.cores:
            warnings += (
                f"Each job runs {job.threads * job.processes} threads on the {requested.cores} "
                "core(s) that it reserves. Raise cores=, or leave out --nthreads.",
            )
        batch = Batch(job.processes, request.walltime, logs[1], logs[2])
        return Draft(attributes, text, theirs or attributes["args"][0], files, batch, warnings)

    def _command(
        self,
        kind: Kind,
        attributes: Mapping[str, Any],
        memory: int | None,
        settings: dict[str, Any],
        files: dict[str, bytes],
    ) -> list[str]:
        job = kind.options
        if "remoteCommand" not in attributes and job.script is None:
            name = _add(files, "settings.json", json.dumps(settings).encode())
            extra = (*job.worker_extra_args, *template.worker_arguments(attributes))
            return script.our_workers(job, self.address, memory, name, extra)

        # The preload tells the scheduler which job a worker is in, whatever its name.
        mine = {"distributed": {"worker": worker_args.with_our_preload()}}
        name = _add(files, "settings.json", json.dumps(dask.config.merge(settings, mine)).encode())
        files["dask"] = script.stand_in(job.python, "dask")
        files["dask-worker"] = script.stand_in(job.python, "distributed.cli.dask_worker")
        if job.script and "remoteCommand" not in attributes:
            program = f'"$drmaa_private/{_add(files, "script", Path(job.script).read_bytes())}"'
        else:
            program = quote(attributes["remoteCommand"])
        extra = (*job.worker_extra_args, *attributes["args"])
        return script.their_script(program, self.address, name, extra)

    def _place_logs(self, attributes: dict[str, Any]) -> tuple[dict[int, str], dict[int, str]]:
        """Each log's path, and those that the script must open because the batch system cannot.

        The batch system does it where it can: only then does a log also catch what goes wrong
        before the script starts, and why the job was killed.
        """
        paths, redirects = {}, {}
        joined = attributes.get("joinFiles")
        for fd, (name, end) in _LOGS.items():
            given = attributes["outputPath" if joined else name]
            if given in self.usual_logs().values():
                paths[fd] = f"{self.folders.logs}/worker.{ID}job.{'out' if joined else end}"
                if not (self.dialect.log_id and self._is_plain(str(self.folders.logs))):
                    redirects[fd] = paths[fd]
            else:
                paths[fd] = _expanded(given, attributes["workingDirectory"])
                if self.dialect.site.backend == "local":
                    redirects[fd] = paths[fd] = re.sub(f"{ID}(array|index)", f"{ID}job", paths[fd])
        for fd, (name, _) in _LOGS.items():
            path = "/dev/null" if fd in redirects else attributes[name]
            attributes[name] = path if re.match(r"[\w.-]*:", path) else f":{path}"
        return paths, redirects

    def _is_plain(self, path: str) -> bool:
        return bool(re.fullmatch(self.dialect.plain_path, path))


def _dask_environment(settings: dict[str, Any]) -> dict[str, str]:
    key = "distributed.nanny.pre-spawn-environ"
    variables = {**_BEFORE_PYTHON, **dask.config.get(key), **dask.config.get(key, {}, settings)}
    return {name: str(value) for name, value in variables.items() if value is not None}


def _add(files: dict[str, bytes], name: str, content: bytes) -> str:
    name = f"{hashlib.sha256(content).hexdigest()[:10]}-{name}"
    files[name] = content
    return name


def _expanded(drmaa_path: str, directory: str) -> str:
    path = re.sub(r"^[\w.-]*:", "", drmaa_path)
    path = path.replace("$drmaa_hd_ph$", f"{Path.home()}/").replace(
        "$drmaa_wd_ph$", f"{directory}/"
    )
    for pattern, mark in _PLACEHOLDERS.items():
        path = re.sub(pattern, mark, path)
    return os.path.join(directory, path)
