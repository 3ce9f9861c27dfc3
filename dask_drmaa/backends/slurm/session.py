"""A session through sbatch, squeue and scancel."""

import contextlib
import functools
import math
import os
import re
import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from ... import causes
from ...errors import UnreachableError
from ..commands import Output, check_output, run, user, within
from ..jobs import PollResult, Reason, Report, State, indices, unknown_state, unschedulable
from ..requests import ClusterTag, Site, Submission
from ..session import CommandSession, listed_ranges, task_ids
from .dialect import Slurm, read_time

#: The signal that Slurm reports for a job whose log it could not open.
_NOT_LAUNCHED = 53
#: How long a kill waits for the list of its jobs' steps.
_STEPS_SECONDS = 5
#: The states of an ended job, each with the reason that it implies.
_ENDINGS = {
    "COMPLETED": None,
    "FAILED": None,
    "OUT_OF_MEMORY": None,
    "NODE_FAIL": None,
    "BOOT_FAIL": None,
    "CANCELLED": Reason.KILLED,
    "PREEMPTED": Reason.KILLED,
    "REVOKED": Reason.KILLED,
    "DEADLINE": Reason.WALLTIME,
    "TIMEOUT": Reason.WALLTIME,
}
_QUEUED = ("PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_FED", "EXPEDITING", "POWER_UP_NODE")
_RUNNING = ("RUNNING", "RESIZING", "SIGNALING")
#: Reasons for waiting that no end of another job or of a downtime can lift.
_NEVER = (
    r"Partition(Config|TimeLimit)|BadConstraints|MaxMemPerLimit|DependencyNeverSatisfied"
    r"|(QOS|Assoc)Max\w+Per(Job|Node)(Limit)?|QOSMin\w+|(QOS|Account)NotAllowed"
)


class _Row(NamedTuple):
    """A line of squeue, by the names of its fields. The comment may hold any character."""

    JobArrayID: str
    State: str
    exit_code: str
    BatchHost: str
    NodeList: str
    TimeUsed: str
    tres_alloc: str
    tres_per_node: str
    Partition: str
    TimeLimit: str
    EndTime: str
    PreemptTime: str
    Reason: str
    Command: str
    Comment: str


class SlurmSession(CommandSession):
    """Tags jobs in their comment, and lists all of the user's jobs with one squeue."""

    dialect_class = Slurm
    no_answer = (
        "Unable to contact|timed out|Zero Bytes|Communication|Connection re|Protocol auth"
        "|Unexpected message"
    )
    refused = "Batch job submission failed|sbatch: .*(option|[Ii]nvalid)"
    already_ended = "Invalid job id|already complet"
    # With only --full, Slurm sends SIGCONT first. With only --batch, it kills only the shell.
    kill_command = "scancel --batch --full --signal=KILL"

    def __init__(self) -> None:
        # These would hide our jobs from us, or keep sbatch from answering.
        for name in list(os.environ):
            if name.startswith(("SQUEUE_", "SCANCEL_", "SINFO_")) or name == "SBATCH_WAIT":
                del os.environ[name]
        if cluster := chosen_cluster():
            if "," in cluster or cluster == "all":
                raise UnreachableError(
                    f"SLURM_CLUSTERS or SBATCH_CLUSTERS is {cluster!r}, and job ids are unique "
                    "only within one cluster. Name one."
                )
            os.environ["SLURM_CLUSTERS"] = os.environ["SBATCH_CLUSTERS"] = cluster
        try:
            config = dict(
                re.findall(r"(?m)^(\w+)\s*= (.*)", check_output("scontrol", "show", "config"))
            )
        except UnreachableError as error:
            raise UnreachableError(f"{error} Check that squeue works on this host.") from None
        if config.get("MaxArraySize", "").isdigit():
            self.array_limit = max(0, int(config["MaxArraySize"]) - 1)  # our indices start at 1
        system, kill_wait = f"Slurm {config.get('SLURM_VERSION', '')}", config.get("KillWait", "")
        grace = max(Site.grace, _number(kill_wait))
        self.site = Site("slurm", "slurm", system, searchable=True, grace=grace)

    # Submitting and cancelling

    def tag_option(self, submission: Submission) -> str:
        return f"--comment={submission.tag}"

    def run_submit(self, submission: Submission, *options: str) -> Output:
        return run(
            "sbatch",
            "--parsable",
            *([self.tag_option(submission)] if submission.shows_tag else []),
            *self.options(submission),
            *options,
            submission.script,
            until="(sleeping and|disabled,) retrying",  # it would, for two minutes
        )

    def submitted_ids(self, stdout: str, submission: Submission) -> list[str]:
        # With other numbers among a wrapper's words, only the queue can tell which is ours.
        answer = re.search(r"Submitted batch job (\d+)", stdout)
        answer = answer or re.fullmatch(r"(?:\D*\n)?(\d+)(?:;\S+)?(?:\n\D*)?", stdout)
        return task_ids(answer[1], "{}_{}", submission) if answer else []

    def why_refused(self, submission: Submission) -> str:
        # slurm-drmaa has one message for all policy limits, and from Slurm 24.11 for all refusals.
        trial = self.run_submit(submission, "--test-only")
        refused = trial.returncode > 0 and not re.search(self.no_answer, trial.stderr)
        return trial.stderr if refused else ""

    def cancel_targets(self, job_ids: Sequence[str], whole_arrays: Collection[str]) -> list[str]:
        return listed_ranges(self.id_format.spans(job_ids), whole_arrays, "{}_[{}]")

    def kill(self, job_ids: Sequence[str]) -> None:
        # The steps go first, since Slurm sends them SIGCONT when their batch script ends.
        with contextlib.suppress(UnreachableError), within(_STEPS_SECONDS):
            steps = run("squeue", "--steps", "-ho%i", f"--jobs={','.join(job_ids)}").stdout.split()
            if numbered := [step for step in steps if step.rpartition(".")[2].isdigit()]:
                run("scancel", "--signal=KILL", *numbered)
        super().kill(job_ids)

    def cancel_failed(self, output: Output) -> bool:
        # scancel can exit with 0 after a timeout, and with an error for a job that has ended.
        errors = [line for line in output.stderr.splitlines() if "error" in line]
        unknown = any(not re.search(self.already_ended, line) for line in errors)
        return unknown or super().cancel_failed(output)

    # Polling

    def poll(self, job_ids: Sequence[str], tag: ClusterTag) -> PollResult:
        known, result = self.id_format.arrays(job_ids), PollResult({}, {})
        with_queues, most_nodes = functools.cache(self.with_queues), functools.cache(_most_nodes)
        for array, tasks, row in _squeue(known):
            # A comment of the user's or the site's may have replaced our tag.
            our_script = row.Command.startswith(f"{tag.private_directory}/")
            found_tag = tag.find(f"{row.Comment} {os.path.basename(row.Command)}")
            if found_tag := found_tag or (row.Command if our_script else ""):
                result.tags[array] = found_tag
            elif array not in known:
                continue
            report = _report(row)
            # Slurm also gives this reason while nodes are down.
            in_doubt = report.detail == "PartitionNodeLimit" and "," not in row.Partition
            if in_doubt and not most_nodes(row.Partition):  # its nodes join as they are needed
                report = replace(report, lacks_node=True)
            elif in_doubt and _with_size(report, row).nodes > most_nodes(row.Partition):
                report = unschedulable(f"{report.detail} in partition {row.Partition}")
            if report.unschedulable:
                report = unschedulable(with_queues(report.detail))
            ids = [f"{array}_{index}" for index in indices(tasks)] or [array]
            result.reports.update(dict.fromkeys(ids, report))
        return result

    def queues(self) -> dict[str, str]:
        nodes = check_output(
            "sinfo", "-he", "-OPartitionName:|,CPUs:|,Memory:|,Time:|,Gres:|"
        ).splitlines()
        rows: dict[str, list[list[str]]] = {}
        for name, *facts in (line.split("|") for line in nodes if line.count("|") == 5):
            rows.setdefault(name, []).append(facts)
        queues, caps = {}, {}
        for line in run("scontrol", "-o", "show", "partition").stdout.splitlines():
            name = line.partition(" ")[0].removeprefix("PartitionName=")
            caps[name] = re.findall(r"\b(?:Max(?:Nodes|\w+Per\w+)|TotalNodes)=\d+", line)
        for name, found in rows.items():
            cores, memory, times, gres, _ = zip(*found, strict=True)
            limits = [f"{max(map(_number, cores))} cores", f"{max(map(_number, memory))} MiB"]
            extras = sorted(set(gres) - {"(null)", ""})
            queues[name] = ", ".join(
                [*limits, *extras, f"time limit {times[0]}", *caps.get(name, ())]
            )
        return queues


def chosen_cluster() -> str:
    """Return the cluster that the environment names, at a site with several, or "".

    sbatch reads both variables, and the other commands only the first.
    """
    return os.environ.get("SLURM_CLUSTERS") or os.environ.get("SBATCH_CLUSTERS", "")


def _most_nodes(partition: str) -> float:
    """Return the most nodes that one job can have in a partition."""
    shown = run("scontrol", "show", "partition", partition).stdout
    return min(map(int, re.findall(r"\b(?:Max|Total)Nodes=(\d+)", shown)), default=math.inf)


def _squeue(known: Collection[str]) -> list[tuple[str, str, _Row]]:
    """List the user's jobs, including recently ended ones, as (array id, task ranges, row)."""
    columns = ",".join(f"{field}:|" for field in _Row._fields).replace("tres_alloc", "tres-alloc")
    columns = columns.replace("tres_per_node", "tres-per-node")
    # Without SLURM_BITSTR_LEN, a long list of waiting tasks is cut short.
    settings = {"SLURM_BITSTR_LEN": "0", "SLURM_TIME_FORMAT": "%s"}
    listing = check_output("squeue", "-ah", "-tall", f"-u{user()}", f"-O{columns}", **settings)
    rows = []
    for line in listing.splitlines():
        values = [value.strip() for value in line.split("|", len(_Row._fields) - 1)]
        match = re.fullmatch(r"(\d+)(?:_\[?([\d,:-]+)(%\d+)?\]?)?", values[0])
        if match and len(values) == len(_Row._fields):
            rows.append((match[1], match[2] or "", _Row(*values)))
    if not rows and any(array in known for array in re.findall(r"(?m)^\s*(\d+)", listing)):
        raise UnreachableError("squeue's answer cannot be read. Does a wrapper drop its -O option?")
    return rows


def _report(row: _Row) -> Report:
    """Translate a line of squeue into a report."""
    state, host = row.State, row.BatchHost if row.NodeList else None
    detail = "" if row.Reason in ("None", "NonZeroExitCode") else row.Reason
    preempted = row.PreemptTime[:1].isdigit()
    if state in _ENDINGS:
        ending = _ending(row, "PREEMPTED" if preempted else state, detail)
        return _with_size(replace(ending, host=host, ran=read_time(row.TimeUsed)), row)
    if re.search("(?i)launch.failed", detail):
        return Report(State.HELD, reason=Reason.NEVER_CONNECTED, detail=detail)
    if state in ("COMPLETING", "STAGE_OUT"):  # these states hide how the job has ended
        return Report(State.RUNNING, host, detail="PREEMPTED" if preempted else "", ending=True)
    if state in ("SUSPENDED", "STOPPED"):
        return Report(State.HELD, host, detail=state, suspended=True)
    if "Held" in detail or "HOLD" in state or state == "SPECIAL_EXIT":
        return Report(State.HELD, detail=detail or state)
    if state in _QUEUED:
        # For a job that may run in several partitions, the reason is that of only one.
        if re.fullmatch(_NEVER, detail) and "," not in row.Partition:
            return unschedulable(f"{detail} in partition {row.Partition}")
        return Report(State.QUEUED, detail=detail)
    if state not in _RUNNING:
        return unknown_state(state)

    limit = read_time(row.TimeLimit) or math.inf
    running = _with_size(Report(State.RUNNING, host, walltime=limit), row)
    with contextlib.suppress(ValueError):  # a wrapper may have dropped SLURM_TIME_FORMAT
        running = replace(running, time_left=int(row.EndTime) - time.time())
    # No signal tells a batch script of its grace time, but EndTime moves to the end of that.
    return replace(running, reason=Reason.KILLED, detail="PREEMPTED") if preempted else running


def _ending(row: _Row, state: str, detail: str) -> Report:
    """Return the report on a job that has ended in ``state``."""
    # Slurm 22.05 shows a wait status, and 24.11 status:signal.
    first, *second = map(int, re.findall(r"\d+", row.exit_code) or [0])
    status, signal = (first, second[0]) if second else (first >> 8, first & 127)
    if signal and state == "FAILED":  # releases differ in the reason that they give
        detail = "JobLaunchFailure" if signal == _NOT_LAUNCHED else ""
    elif state not in ("COMPLETED", "FAILED"):
        detail = state
    launched = bool(row.NodeList) and signal != _NOT_LAUNCHED
    exit_status = (128 + signal if signal else status) if launched else None
    cause = causes.OVER_MEMORY_LIMIT if state == "OUT_OF_MEMORY" else None
    return Report(State.ENDED, None, exit_status, _ENDINGS[state], detail, cause=cause)


def _with_size(report: Report, row: _Row) -> Report:
    """Add the job's nodes, cores and GPUs to its report.

    GPUs are among the allocated resources only where the site accounts for them.
    """
    amounts = {name: int(n) for name, n in re.findall(r"([\w/]+)=(\d+)", row.tres_alloc)}
    per_node = re.search(r"gpu(?::[^:,]+)?[:=](\d+)", row.tres_per_node)
    nodes = amounts.get("node", 1)
    gpus = amounts.get("gres/gpu") or (int(per_node[1]) * nodes if per_node else None)
    return replace(report, nodes=nodes, cores=amounts.get("cpu"), gpus=gpus)


def _number(text: str) -> int:
    """Return the number at the start of a text such as ``30 sec`` or ``64+``, or 0."""
    match = re.match(r"\d+", text)
    return int(match[0]) if match else 0
