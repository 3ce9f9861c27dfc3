"""Start a detached cluster's service unless it is running, and wait until its scheduler is up."""

import asyncio
import contextlib
import os
import pprint
import re
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any

from ..backends import registry
from ..backends.jobs import State
from ..backends.keeper.client import KeeperClient
from ..backends.keeper.ledger import Ledger
from ..config.job import resolve
from ..config.options import CHECKS, ClusterOptions, JobOptions
from ..control.interface import AdaptiveSettings
from ..dask_ext import credentials
from ..display.progress import ProgressLine, someone_watches
from ..errors import WorkerStartError
from ..jobscript.builder import JobBuilder
from ..jobscript.files import ClusterFiles
from ..utils import output, permissions, units
from ..utils.backoff import Backoff
from . import health, records, saved, scheduler_job, stopping
from . import plan as plans
from .plan import Origin, Plan, save_plan
from .records import START_ERRORS, Phase, Record

#: Where no progress line shows, a warning says after this long what is being waited for.
_LONG_WAIT_SECONDS = 10


def ensure(
    options: ClusterOptions,
    job: JobOptions,
    keywords: Mapping[str, Any],
    size: int | AdaptiveSettings | None = None,
) -> Record:
    """Return the record of the cluster that ``options`` names. Launch or resume it if need be.

    ``keywords`` are those from which ``options`` and ``job`` were made. A cluster that has other
    keywords is an error. ``size`` applies only to a new cluster.
    """
    name = str(options.name)
    while True:
        new = Record(name, options.token, keywords=_as_text(keywords))
        new.settings = _settings_as_text(options, job)
        if found := _find_live_or_saved(name):
            _require_same_keywords(found, new)
            if not found.ending or (found := _resume(found)):
                return found
        else:
            options = replace(options, first_token=options.token)
            python = scheduler_job.keywords(options, job).python
            origin = Origin.here(options.scheduler_job is None or python == (sys.executable,))
            if _launch(Plan(new, options, job, origin, size), ended=None):
                return new


def find(name: str) -> Record:
    """Return a cluster's record. First resume the cluster, if it has ended and left work."""
    while saved.journal_path(record := records.read(name)).exists():
        if not saved.can_resume(record := _settled(record)):
            break
        if resumed := _resume(record):
            return resumed
    return record


def _settled(record: Record) -> Record:
    """Return the record of a cluster that is alive, or else after it has been cleaned up."""
    record = health.check(record)
    if record.ending and not record.cleaned_up:
        record = stopping.wait_until_closed(record)
    if record.ending and not record.cleaned_up:
        record = stopping.kill(record, record.ending)
    return record


def _find_live_or_saved(name: str) -> Record | None:
    """Return a cluster's record. Free the name of one that has ended and left no work."""
    try:
        record = _settled(records.read(name))
    except records.NoRecordError:
        return None
    if not record.ending or saved.can_resume(record):
        return record
    if not record.reported:
        output.show_warning(f"{health.report_ending(record)}\nA new one is started.")
    if record.job_id:  # the scheduler's job outlasts its cluster a moment
        stopping.kill(record, record.ending)
    records.remove(record)
    return None


def _resume(ended: Record) -> Record | None:
    """Launch a new scheduler for a cluster that has ended. Return None if someone else has."""
    record = Record(ended.name, records.next_token(ended), log_directory=ended.log_directory)
    record.keywords, record.settings, record.environ = ended.keywords, ended.settings, ended.environ
    report = saved.report(ended)
    if not (report and _launch(plans.resumed(record), ended)):
        return None
    output.show_warning(
        f"The cluster {record.name!r} is resumed, with {saved.describe(report)}. {ended.ending}"
    )
    return record


def _require_same_keywords(found: Record, new: Record) -> None:
    if found.keywords != new.keywords and found.settings != new.settings:
        how = "has saved work, and has" if found.ending else "is running with"
        raise ValueError(
            f"The cluster {new.name!r} {how} other keywords:\n"
            f"{_describe_differences(found, new)}\n"
            f"To use it as it is: DRMAACluster.from_name({new.name!r}). To end it: "
            f"dask-drmaa stop {new.name}"
        )


# Comparing the keywords of two calls


def _as_text(values: Mapping[str, Any]) -> dict[str, str]:
    """Return values as text that is the same in every process: sorted, and without addresses."""
    if isinstance(given := values.get("scheduler_job"), Mapping):
        nested = {f"scheduler_job[{name!r}]": value for name, value in given.items()}
        values = {**values, "scheduler_job": True, **nested}
    texts = {name: pprint.pformat(value, width=sys.maxsize) for name, value in values.items()}
    return {name: re.sub(r" at 0x\w+>", ">", text) for name, text in texts.items()}


def _settings_as_text(options: ClusterOptions, job: JobOptions) -> dict[str, str]:
    """Return the settings that differ from their defaults.

    Defaults are left out because that of ``python`` differs between processes.
    """
    default = {**vars(ClusterOptions()), **vars(JobOptions())}
    values = {**vars(options), **vars(job)}
    if given := options.scheduler_job:
        checked = vars(JobOptions().changed(given))
        values["scheduler_job"] = {name: checked[name] for name in given}
    return _as_text({name: values[name] for name in CHECKS if values[name] != default[name]})


def _describe_differences(old: Record, new: Record) -> str:
    """Return a line for each setting that differs, with its values as the user gave them.

    Environments are not shown, because they may hold passwords.
    """
    lines = []
    old_texts, new_texts = {**old.settings, **old.keywords}, {**new.settings, **new.keywords}
    for name in sorted(old.settings.keys() | new.settings.keys()):
        if old.settings.get(name) != new.settings.get(name):
            was, now = old_texts.get(name, "not set"), new_texts.get(name, "not set")
            is_secret = re.search(r"\benv\b", name) or "jobEnvironment" in was + now
            lines.append(f"{name} differs" if is_secret else f"{name}: {was}, and here {now}")
    return "\n".join(f"    {line}" for line in lines)


# Launching


def _launch(plan: Plan, ended: Record | None) -> bool:
    """Claim the name and start the service. Return False if another process got the name first.

    ``ended`` is the last record of a cluster that is resumed.
    """
    record, options = plan.record, plan.options
    security = credentials.resolve(options.security)
    protocol = str(options.scheduler_options.get("protocol"))
    if not credentials.uses_tls(security) or "tcp" in protocol:
        raise ValueError(
            "A detached cluster is controlled only over TLS. Leave out security=False."
        )
    given, plan = plan, plan._replace(options=replace(options, security=security))
    template = _check(plan)
    files = ClusterFiles(options)
    record.keys = credentials.of_role(security, "client")
    record.log_directory = str(files.logs)
    record.environ = {**record.environ, **registry.site_environment()}
    record.tags = [[files.tag.prefix, str(files.private)]]
    record.start_timeout, record.silence_logs = float(plan.job.start_timeout), options.silence_logs
    record.set_process(os.getpid())
    if not (records.claim_after(ended, record) if ended else records.claim(record)):
        return False
    with contextlib.ExitStack() as undo:
        undo.callback(files.remove)
        if ended:  # the cluster stays as it was, to be resumed another time
            failed = replace(record, ending=ended.ending, cleaned_up=True, keys={}, reported=True)
            undo.callback(records.write, replace(failed, address=ended.address))
        else:
            undo.callback(records.remove, record)
            undo.callback(saved.discard, record)
        files.create()
        if files.sharing_warning:  # the service finds the directories made, and does not check
            output.show_warning(files.sharing_warning)
        with contextlib.suppress(OSError):  # the home directory may be full, or only for reading
            permissions.make_private_directory(records.link_to_logs(record.token).parent)
            records.link_to_logs(record.token).symlink_to(files.logs)
        plans.save_keywords(record, given.for_resuming())
        if options.scheduler_job is not None:
            _submit_job(plan, files, template)
        else:
            _start_process(plan)
        undo.pop_all()
    return True


def _check(plan: Plan) -> dict[str, Any]:
    """Raise the errors that can be found without a service, and return the workers' template."""
    options = plan.options
    if options.scheduler_job is not None:  # a node has other interfaces than this host
        options = replace(options, scheduler_options={**options.scheduler_options, "interface": ""})
    return plan._replace(options=options).make_controller().template


def _start_process(plan: Plan) -> None:
    """Start the service on this host.

    A shell starts it and exits, so that whatever kills this process's children does not find it.
    """
    record = plan.record
    if registry.in_a_job(os.environ) and plan.options.backend != "allocation":
        output.show_warning(
            f"This process is in a batch job, whose end will probably kill the cluster "
            f"{record.name!r} too. To give its scheduler a job of its own, pass scheduler_job=."
        )
    save_plan(plan)
    command = [sys.executable, *scheduler_job.arguments(record)]
    Path(record.log).touch(permissions.mode_of_files_in(Path(record.log_directory)))
    with open(record.log, "ab") as log:
        shell = subprocess.run(
            ["/bin/sh", "-c", '"$@" >&2 & echo $!', "sh", *command],
            cwd=plan.origin.directory,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            start_new_session=True,
            check=True,
        )
    record.set_process(int(shell.stdout))
    records.write(record, as_launcher=True)


def _submit_job(plan: Plan, worker_files: ClusterFiles, worker_template: dict[str, Any]) -> None:
    """Submit the service as a job. It is submitted once, and stays if this process exits."""
    record, options, job = plan.record, plan.options, plan.job
    files = ClusterFiles(options, for_scheduler=True)
    ledger = Ledger(options.backend, options.dialect, files.tag)
    keeper = KeeperClient(ledger, options.batch_timeout, record.environ)
    try:
        site = health.run_blocking(keeper.open())
        # What this site cannot do for the workers raises here, and not after hours in the queue.
        builder = JobBuilder(registry.dialect_for(site), worker_files, {})
        builder.build(resolve(job, worker_template))
        own_job = scheduler_job.SchedulerJob(plan, site, files)
        own = scheduler_job.keywords(options, job)
        record.backend, record.dialect = site.backend, site.dialect
        record.tags.insert(0, [files.tag.prefix, str(files.private)])
        record.job_names = [own_job.name]
        record.start_timeout, record.login_shell = float(own.start_timeout), own.login_shell
        save_plan(plan)
        records.write(record, as_launcher=True)
        record.job_id = health.run_blocking(own_job.submit(keeper))
        record.host, record.pid = "", 0
        records.write(record, as_launcher=True)
        keeper.discard()  # or the keeper would cancel the job when this process exits
    except BaseException:
        keeper.release()
        raise


# Waiting for the scheduler


async def wait_until_running(record: Record) -> Record:
    """Return the record once the cluster's scheduler is up, or raise why it never will be."""
    try:
        record = await asyncio.to_thread(health.check, record)
        if not record.ending:
            with ProgressLine() as line:
                record = await _follow_start(record, line)
    except asyncio.CancelledError:
        if not record.address:
            output.show_warning(
                f"The cluster {record.name!r} is still starting. To end it, run: "
                f"dask-drmaa stop {record.name}"
            )
        raise
    if not record.ending:
        return record
    kind = ValueError if record.address else START_ERRORS.get(record.error, WorkerStartError)
    raise kind(health.report_ending(record))


async def _follow_start(record: Record, line: ProgressLine) -> Record:
    """Show progress until the cluster runs or has ended. Kill it after its ``start_timeout``."""
    reads, polls = Backoff(shortest=0.02, longest=1, factor=1.01), Backoff()
    next_check = polls.next_pause()
    starting_since, user_knows = monotonic(), someone_watches()
    while record.phase not in (Phase.RUNNING, Phase.ENDED):
        await asyncio.sleep(reads.pause_after(line.waited))
        record = await asyncio.to_thread(records.reread, record)
        if line.waited > next_check:
            record = await asyncio.to_thread(health.check, record)
            # Only the check of a job costs the batch system a request.
            next_check = line.waited + (polls.next_pause() if record.job_id else polls.shortest)
        if record.job_id and record.job_state != State.RUNNING:
            starting_since = monotonic()
        elif record.phase is Phase.STARTING and monotonic() > starting_since + record.start_timeout:
            cause = (
                f"Its {record.location} had no scheduler after "
                f"{units.hms(record.start_timeout)}. Raise start_timeout= if the start is only "
                "slow."
            )
            record = await asyncio.to_thread(stopping.kill, record, cause)
        line.show(partial(_describe_wait, record, line.waited))
        if not user_knows and line.waited > _LONG_WAIT_SECONDS:
            user_knows = True
            output.show_warning(_describe_wait(record, line.waited))
    return record


def _describe_wait(record: Record, waited: float) -> str:
    detail = f" ({record.job_detail})" if record.job_detail else ""
    return (
        f"Waiting {units.short_time(waited)} for the scheduler's {record.location}: "
        f"{record.phase.value}{detail}"
    )
