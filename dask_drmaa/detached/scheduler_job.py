"""Submit the job that a service runs in. It is submitted once, and stays if its maker goes."""

import sys
from dataclasses import replace
from typing import Any

from ..backends import registry
from ..backends.keeper.client import KeeperClient
from ..backends.keeper.ledger import Ledger
from ..backends.requests import Site, Submission
from ..config import defaults
from ..config.job import resolve
from ..config.options import INHERITED, JobOptions
from ..jobscript import script
from ..jobscript.builder import JobBuilder, PreparedJob
from ..jobscript.files import ClusterFiles
from . import plan, queue, records
from .plan import Plan


def submit(planned: Plan, workers_files: ClusterFiles, workers_template: dict[str, Any]) -> None:
    record, options, job, _ = planned
    files = ClusterFiles(options, for_scheduler=True)
    keeper = KeeperClient(
        Ledger(options.backend, options.dialect, files.tag), options.batch_timeout
    )
    try:
        site = queue.blocking(keeper.open())
        # What this site cannot do for the workers raises now, and not after hours in the queue.
        builder = JobBuilder(registry.dialect_for(site), workers_files, {})
        builder.build(resolve(job, workers_template))
        prepared = _prepare(planned, site, files)
        files.store(prepared.files)
        records.write(record, as_maker=True)
        tag = f"{files.tag.prefix}1"
        submission = Submission(prepared.template, 1, tag, is_array=False)
        [record.job_id] = queue.blocking(keeper.call("submit", submission))
        record.host, record.pid = "", 0
        records.write(record, as_maker=True)
        keeper.discard()  # or it would cancel the job when we go
    except BaseException:
        keeper.release()
        raise


def _prepare(planned: Plan, site: Site, files: ClusterFiles) -> PreparedJob:
    record, options, job, _ = planned
    dialect = registry.dialect_for(site)
    inherited = JobOptions(**{name: getattr(job, name) for name in INHERITED}, job_arrays=False)
    own = inherited.changed(
        {"job_name": f"scheduler-{files.label}", **(options.scheduler_job or {})}
    )
    own = replace(own, job_extra_directives=dialect.signal_before_kill + own.job_extra_directives)
    command = [*own.python, "-c", script.MAIN.format("detached"), str(record.directory)]
    prepared = JobBuilder(dialect, files, {}).build(resolve(own, {}), service=command)

    record.backend, record.dialect = site.backend, site.dialect
    record.tags.insert(0, [files.tag.prefix, str(files.private)])
    record.job_names = [prepared.template["jobName"]]
    record.start_timeout, record.login_shell = float(own.start_timeout), own.login_shell
    plan.save(planned, defaults.snapshot(), same_python=own.python == (sys.executable,))
    return prepared
