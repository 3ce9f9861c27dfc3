"""Give a name a service, unless it has one with the same keywords."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..backends.registry import in_a_job, site_environment
from ..config import defaults
from ..config.options import ClusterOptions, JobOptions
from ..control.interface import AdaptiveSettings
from ..dask_ext import credentials
from ..jobscript import script
from ..jobscript.files import ClusterFiles
from ..utils import output
from . import differences, health, plan, records, scheduler_job, stopping
from .life import controller_for
from .record import Record


def ensure(
    options: ClusterOptions,
    job: JobOptions,
    keywords: Mapping[str, Any],
    size: int | AdaptiveSettings | None = None,
) -> Record:
    """``keywords`` are those that ``options`` and ``job`` came from."""
    new = Record(str(options.name), options.token, keywords=differences.as_text(keywords))
    new.settings = differences.settings(options, job)
    while not (found := _living(new.name)):
        if _launch(plan.Plan(new, options, job, size)):
            return new
    if found.keywords != new.keywords and found.settings != new.settings:
        raise ValueError(
            f"The cluster {new.name!r} is running with other keywords:\n"
            f"{differences.between(found, new)}\n"
            f"To use it as it is: DRMAACluster.from_name({new.name!r}). To end it: "
            f"dask-drmaa stop {new.name}"
        )
    return found


def _living(name: str) -> Record | None:
    """A cluster that has ended gives up its name."""
    try:
        record = health.examined(records.read(name))
    except records.NoRecordError:
        return None
    if not record.ending:
        return record
    record = record if record.swept else stopping.closed(record)
    if not record.told:
        output.show_warning(f"{health.tell(record)}\nA new one is started.")
    stopping.stop(record)
    return None


def _launch(planned: plan.Plan) -> bool:
    """False if someone else has taken the name first."""
    record, options, job, _ = planned
    security = credentials.resolve(options.security)
    if not credentials.uses_tls(security) or "tcp" in str(
        options.scheduler_options.get("protocol")
    ):
        raise ValueError(
            "A detached cluster is controlled only over TLS. Leave out security=False."
        )
    planned = planned._replace(options=replace(options, security=security))
    template = _check(planned)
    files = ClusterFiles(options)
    record.keys = credentials.of_role(security, "client")
    record.log_folder, record.environ = str(files.logs), site_environment()
    record.tags = [[files.tag.prefix, str(files.private)]]
    record.start_timeout, record.silence_logs = float(job.start_timeout), options.silence_logs
    record.run_by(os.getpid())
    if not records.claim(record):
        return False
    with contextlib.ExitStack() as undo:
        undo.callback(records.remove, record)
        undo.callback(files.remove)
        files.create()
        if options.scheduler_job is not None:
            scheduler_job.submit(planned, files, template)
        else:
            _spawn(planned)
        undo.pop_all()
    return True


def _check(planned: plan.Plan) -> dict[str, Any]:
    """Raise now what needs no service to be found out. Returns the workers' template."""
    options = planned.options
    if options.scheduler_job is not None:  # a node has other interfaces than we do
        options = replace(options, scheduler_options={**options.scheduler_options, "interface": ""})
    return controller_for(planned._replace(options=options)).template


def _spawn(planned: plan.Plan) -> None:
    """Through a shell that exits, so that nothing which ends our children finds the service."""
    record = planned.record
    if in_a_job(os.environ) and planned.options.backend != "allocation":
        output.show_warning(
            f"This process is in a batch job, whose end will probably kill the cluster "
            f"{record.name!r} too. To give its scheduler a job of its own, pass scheduler_job=."
        )
    plan.save(planned, defaults.snapshot(), same_python=True)
    command = [sys.executable, "-c", script.MAIN.format("detached"), str(record.directory)]
    with open(record.log, "ab") as log:
        shell = subprocess.run(
            ["/bin/sh", "-c", '"$@" >&2 & echo $!', "sh", *command],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            start_new_session=True,
            check=True,
        )
    record.run_by(int(shell.stdout))
    records.write(record, as_maker=True)
