"""Say what went wrong with a job, in words that lead to the fix."""

from __future__ import annotations

import os
import textwrap

from .errors import BatchSystemError, SubmissionError, WorkerStartError, connection_advice
from .jobs import Job, Reason
from .retries import FAILED_STARTS, Retries

_RESUME = "then call scale() or adapt() again."


def tail(path: str, lines: int, size: int = 2**16) -> str | None:
    """The end of a log, or None if it cannot be read."""
    try:
        with open(path, "rb") as log:
            log.seek(max(0, os.fstat(log.fileno()).st_size - size))
            return "\n".join(log.read(size).decode(errors="replace").splitlines()[-lines:])
    except OSError:
        return None


def summary(job: Job) -> str:
    """One sentence on how a job ended."""
    where = f" on {job.host}" if job.host else ""
    facts = [f"exit status {job.exit_status}" if job.exit_status is not None else "", job.detail]
    more = "; ".join(filter(None, facts))
    return f"Job {job.job_id}{where}: {job.reason}{f' ({more})' if more else ''}."


def why_paused(retries: Retries, address: str, script_folder: str) -> BatchSystemError:
    """The error for a pool that submits no more. Reads a log, so it may block."""
    job = retries.paused_by
    if not isinstance(job, Job):
        return SubmissionError(f"{job}\nNo more jobs will be submitted. Fix the cause, {_RESUME}")

    if len(retries.failed_starts) >= FAILED_STARTS:
        what = f"{len(retries.failed_starts)} submissions in a row ended before a worker connected"
    else:
        what = f"The jobs of {len(retries.short_lives)} submissions in a row ended early"
    lines = [f"{what}; no more will be submitted.", summary(job)]
    if text := tail(job.stderr, 15):
        lines += [f"End of {job.stderr}:", textwrap.indent(text, "    ")]
    else:
        lines += [f"It wrote nothing to {job.stderr}. Can the nodes write there?"]
    if job.exit_status == 127 and (not text or f"Job {job.job_id} started" not in text):
        lines += [f"The nodes may not see {script_folder}. Set log_directory= to a shared folder."]
    if job.reason is Reason.NEVER_CONNECTED and job.terminate_at and job.started_at:
        lines += ["It was ended after start_timeout=; raise that if the start is only slow."]
        lines += [connection_advice(address)]
    lines += [f"Fix the cause (see cluster.job_script()), {_RESUME}"]
    return WorkerStartError("\n".join(lines))
