"""Give a name a service, unless it has one with the same keywords."""

import contextlib
import os
import pprint
import re
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from .. import notices
from ..batch.keeper.environment import site_environment
from ..control.controller import Controller
from ..scheduling import credentials
from ..spec import config
from ..spec.options import CHECKS, ClusterOptions, JobOptions
from ..submit import script
from ..submit.files import ClusterFiles
from . import health, plan, records, scheduler_job, stopping
from .record import Record


def ensure(options: ClusterOptions, job: JobOptions, keywords: Mapping[str, Any]) -> Record:
    """``keywords`` are those that ``options`` and ``job`` came from."""
    new = Record(str(options.name), options.token, keywords=_as_text(keywords))
    new.settings = _settings(options, job)
    while not (found := _living(new.name)):
        if _launch(new, options, job):
            return new
    if found.keywords != new.keywords and found.settings != new.settings:
        raise ValueError(
            f"The cluster {new.name!r} is running with other keywords:\n"
            f"{_differences(found, new)}\n"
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
        notices.show(f"{health.tell(record)}\nA new one is started.")
    stopping.stop(record)
    return None


# Starting


def _launch(record: Record, options: ClusterOptions, job: JobOptions) -> bool:
    """False if someone else has taken the name first."""
    security = credentials.resolve(options.security)
    if not credentials.uses_tls(security) or "tcp" in options.scheduler_options.get("protocol", ""):
        raise ValueError(
            "A detached cluster is controlled only over TLS. Leave out security=False."
        )
    options, in_job = replace(options, security=security), options.scheduler_job is not None
    template = _check(options, job)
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
        planned = plan.Plan(record, options, job)
        if in_job:
            scheduler_job.submit(planned, files, template)
        else:
            _spawn(planned)
        undo.pop_all()
    return True


def _check(options: ClusterOptions, job: JobOptions) -> dict[str, Any]:
    """Raise now what needs no service to be found out. Returns the workers' template."""
    if options.scheduler_job is not None:  # a node has other interfaces than we do
        options = replace(options, scheduler_options={**options.scheduler_options, "interface": ""})
    return Controller(options, job).template


def _spawn(planned: plan.Plan) -> None:
    """Through a shell that exits, so that nothing which ends our children finds the service."""
    record = planned.record
    plan.save(planned, config.snapshot(), same_python=True)
    command = [sys.executable, "-c", script.MAIN.format("service"), str(record.folder)]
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


# Comparing keywords


def _settings(options: ClusterOptions, job: JobOptions) -> dict[str, str]:
    """Those that are not as usual, since the usual ``python`` differs between processes."""
    usual = {**vars(ClusterOptions()), **vars(JobOptions())}
    values = {**vars(options), **vars(job)}
    if of_job := options.scheduler_job:
        values["scheduler_job"] = {name: vars(job.changed(of_job))[name] for name in of_job}
    return _as_text({name: values[name] for name in CHECKS if values[name] != usual[name]})


def _as_text(values: Mapping[str, Any]) -> dict[str, str]:
    """Dicts are sorted, and objects lose their addresses."""
    texts = {name: pprint.pformat(value, width=sys.maxsize) for name, value in values.items()}
    return {name: re.sub(r" at 0x\w+>", ">", text) for name, text in texts.items()}


def _differences(old: Record, new: Record) -> str:
    lines = []
    for name in CHECKS:
        if old.settings.get(name) != new.settings.get(name):
            was, now = ({**it.settings, **it.keywords}.get(name, "not set") for it in (old, new))
            is_secret = name == "env" or "'env'" in was + now or "jobEnvironment" in was + now
            lines.append(
                f"    {name} differs" if is_secret else f"    {name}: {was}, and here {now}"
            )
    return "\n".join(lines)
