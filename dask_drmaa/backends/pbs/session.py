"""A session through qsub, qselect, qstat and qdel of PBS Pro and OpenPBS."""

import functools
import math
import re
from collections.abc import Collection, Iterable, Sequence

from ... import causes
from ...errors import UnreachableError
from ..commands import Output, check_output, command_error, run, user
from ..jobs import (
    FORGOTTEN,
    PollResult,
    Reason,
    Report,
    State,
    indices,
    unknown_state,
    unschedulable,
)
from ..options import read_clock
from ..requests import ClusterTag, Site, Submission
from ..session import CommandSession
from .dialect import PBSPro

#: A job's attributes, by their names.
_Record = dict[str, str]

#: What qstat says if all jobs that it was asked about have ended, without and with job history.
_GONE = "Unknown Job Id|Job has finished"
#: Values of Exit_status, and the substate of a job that was deleted.
_OVER_WALLTIME = -29
_OVER_MEMORY = (-26, -27)
_DELETED = "91"
#: The substate of a job that has moved to another server, until it ends there.
_MOVED = "94"
#: Reasons for "Can Never Run" that a new node could lift: no node has the wanted value of a
#: resource, or any of it at all, or there are too few nodes.
_LACKS_NODE = r" != |\bT: 0[a-z]*\)|(?i:not enough total nodes|no available resources on nodes)"


class PBSSession(CommandSession):
    """Finds jobs by name with qselect, and by a tag among their arguments or variables."""

    dialect_class = PBSPro
    no_answer = "not connect|n't connect|Connection re|Communication failure|End of File|timed out"
    refused = r"qsub: |usage: qsub"
    already_ended = "Unknown Job Id|has finished|Request invalid for|exiting|already"
    kill_command = "qsig -s KILL"

    def __init__(self) -> None:
        version = run("qstat", "--version").stdout
        if "pbs_version" not in version:
            raise UnreachableError(
                "The qstat on the PATH is not that of PBS Pro or OpenPBS. Torque and Grid Engine "
                'need backend="drmaa".'
            )
        try:
            [server] = records(check_output("qstat", "-Bf"), "Server").values()
        except (UnreachableError, ValueError) as error:
            raise UnreachableError(f"{error} Check that qstat -B works on this host.") from None
        self.array_limit = int(server.get("max_array_size", 10_000))
        self.site = Site("pbs", "pbspro", f"PBS {server.get('pbs_version')}", searchable=True)
        self._has_history = server.get("job_history_enable") == "True"
        #: Jobs that have one of our names, but not our tag.
        self._foreign: set[str] = set()
        #: Subjobs that no longer waited at the last poll.
        self._started: set[str] = set()

    # Submitting and cancelling

    def tag_option(self, submission: Submission) -> str:
        return f"-v DASK_DRMAA_TAG={submission.tag}"

    def run_submit(self, submission: Submission) -> Output:
        # Without -f, qsub leaves the work to a process that outlives it. Plain jobs share that
        # process's connection: 500 of their own within a minute would use up the reserved ports.
        foreground = ["-f"] if submission.is_array else []
        options = *foreground, *self.options(submission)
        return run("qsub", *options, "--", "/bin/bash", submission.script, submission.tag)

    def submitted_ids(self, stdout: str, submission: Submission) -> list[str]:
        answer = re.search(r"(?m)^\d+(\[\])?\.[A-Za-z][\w.:-]*$", stdout)
        return _subjobs(answer[0], range(1, submission.count + 1)) if answer else []

    def cancel_calls(
        self, job_ids: Sequence[str], whole_arrays: Collection[str]
    ) -> list[list[str]]:
        # OpenPBS's server can crash when one qdel has other ids beside an array's or a range's.
        ids = self.id_format
        parts = [job_id for job_id in job_ids if ids.parse(job_id).array not in whole_arrays]
        targets = [*sorted(ids.arrays(job_ids).intersection(whole_arrays)), *_ranges(parts)]
        plain = [target for target in targets if "[" not in target]
        batches = [plain, *([target] for target in targets if "[" in target)]
        return [batch for batch in batches if batch]

    def cancel_failed(self, output: Output) -> bool:
        # The status is that of only one of the ids.
        return bool(re.search(self.no_answer, output.stderr)) or super().cancel_failed(output)

    # Polling

    def poll(self, job_ids: Sequence[str], tag: ClusterTag) -> PollResult:
        # An array's own record stands for its waiting subjobs. Only the others are asked about.
        known: dict[str, set[str]] = {}
        for job_id in job_ids:
            known.setdefault(self.id_format.parse(job_id).array, set()).add(job_id)
        named = {id for name in list(tag.job_names) for id in _select(name)}
        self._foreign &= named
        arrays = sorted(known.keys() | named - self._foreign)
        answer = self._status([*arrays, *_ranges(self._started.intersection(job_ids))])
        found = answer or {}
        gone = [array for array in arrays if array not in found]
        if answer is not None and self._status(gone) is not None:
            gone = []  # the answer may have been cut short

        result, self._started = PollResult({}, {}), set()
        result.reports.update((id, FORGOTTEN) for array in gone for id in known.get(array, ()))
        with_queues = functools.cache(self.with_queues)
        for array, record in [(array, found[array]) for array in arrays if array in found]:
            script = record.get("Submit_arguments", "").rpartition("/")[2]
            texts = record.get("argument_list", ""), record.get("Variable_List", ""), script
            if found_tag := tag.find(" ".join(texts)):
                result.tags[array] = found_tag
            elif array not in known:
                self._foreign.add(array)
                continue
            if (report := _report(record)).unschedulable:
                report = unschedulable(with_queues(report.detail))
            waiting = _subjobs(array, indices(record.get("array_indices_remaining", "")))
            if "[]" in array and record["job_state"] == "F":  # a finished array keeps its last list
                waiting = []
            result.reports.update(dict.fromkeys(waiting, report))
            if "[]" in array:
                self._started |= _started(array, record, known.get(array, set()), set(waiting))

        found |= self._status(_ranges(self._started - found.keys())) or {}
        result.reports.update((id, _report(found[id])) for id in self._started & found.keys())
        return result

    def _status(self, job_ids: Sequence[str]) -> dict[str, _Record] | None:
        """Return the records of those jobs that PBS still has, or None if it says it has none."""
        if not job_ids:
            return {}
        # Without -E, each id takes a connection, and a few hundred use up the host's reserved
        # ports. As JSON, OpenPBS would show only the first job.
        history = ["-x"] if self._has_history else []
        output = run("qstat", "-f", "-E", *history, *job_ids)
        if self._has_history and "not configured to maintain job history" in output.stderr:
            self._has_history = False
            return self._status(job_ids)
        found = records(output.stdout, "Job Id")
        if output.returncode:
            if re.search(self.no_answer, output.stderr) or not re.search(_GONE, output.stderr):
                raise command_error(output)
            if not found:
                return None
        return {id: record for id, record in found.items() if "job_state" in record}

    def queues(self) -> dict[str, str]:
        nodes = [
            dict(re.findall(r"(?m)^\s+(?:resources_available\.)?(\w+) = (.*)", node))
            for node in check_output("pbsnodes", "-a").split("\n\n")
        ]
        queues = {}
        for name, queue in records(check_output("qstat", "-Qf"), "Queue").items():
            # A node that names no queue serves all.
            own = [node for node in nodes if node.get("queue", name) == name]
            node = max(own, key=lambda node: int(node.get("ncpus", 0)), default={})
            limits = [f"{key}={node[key]}" for key in ("ncpus", "mem", "ngpus") if key in node]
            limits += [f"{key}={queue[key]}" for key in queue if key.startswith("resources_m")]
            queues[name] = ", ".join(limits)
        return queues


def _select(job_name: str) -> list[str]:
    """Return the ids of the user's arrays and plain jobs that have this name."""
    return re.findall(
        r"(?m)^\d+(?:\[\])?\.\S+$", check_output("qselect", "-u", user(), "-N", job_name)
    )


def records(text: str, title: str) -> dict[str, _Record]:
    """Parse the output of ``qstat -f``, where a tab starts a continuation line."""
    blocks = re.split(rf"(?m)^{title}: ", text.replace("\n\t", ""))[1:]
    return {block.split()[0]: dict(re.findall(r"(?m)^    (\S+) = (.*)", block)) for block in blocks}


def _subjobs(array: str, numbers: Iterable[int]) -> list[str]:
    """Return the ids of an array's subjobs with these indices, or the id of a plain job."""
    return [array.replace("[]", f"[{n}]") for n in numbers] if "[]" in array else [array]


def _ranges(job_ids: Iterable[str]) -> list[str]:
    """Compress job ids into ranges. PBS takes one range in an id, and no list of them."""
    return [
        array.replace("[]", f"[{first}-{last}]" if first < last else f"[{first}]")
        for array, runs in PBSPro.id_format.spans(job_ids).items()
        for first, last in runs or [(0, 0)]
    ]


def _started(array: str, record: _Record, known: set[str], waiting: set[str]) -> set[str]:
    """Return the started subjobs to ask about: the known ones, or all if others are running."""
    running = re.findall(r"(?:Running|Exiting):(\d+)", record.get("array_state_count", ""))
    if sum(map(int, running)) > len(known - waiting):
        return set(_subjobs(array, indices(record.get("array_indices_submitted", "")))) - waiting
    return known - waiting


def _report(record: _Record) -> Report:
    """Translate a job's record into a report."""
    state, comment = record["job_state"], record.get("comment", "")
    host = record.get("exec_host", "").partition("/")[0] or None
    if state == "M" and record.get("substate") == _MOVED:
        return Report(State.QUEUED, detail=f"moved to {record.get('queue')}")
    if state in ("X", "F", "M"):
        # A subjob that was deleted, or has no record of its own, shows its array's exit status.
        # A job that has got SIGKILL shows 0.
        has_status = record.get("Exit_status", "0") != "0" and record.get("substate") != _DELETED
        return _ending(record, host) if host and has_status else FORGOTTEN
    if state == "E":
        return Report(State.RUNNING, host, ending=True)
    if state in ("S", "U"):
        return Report(State.HELD, host, detail="suspended", suspended=True)
    if state == "R":
        walltime = read_clock(record.get("Resource_List.walltime", ""))
        cores, gpus = (int(record.get(f"Resource_List.{key}", 0)) for key in ("ncpus", "ngpus"))
        return Report(State.RUNNING, host, walltime=walltime or math.inf, cores=cores, gpus=gpus)
    if "too many failed attempts" in comment:
        return Report(State.HELD, reason=Reason.NEVER_CONNECTED, detail=comment)
    if state == "H" or record.get("Hold_Types", "n") != "n":
        return Report(State.HELD, detail="on hold")
    if state not in ("Q", "W", "T", "B"):
        return unknown_state(state)
    if comment.startswith("Can Never Run"):
        if re.search(_LACKS_NODE, comment):
            return Report(State.QUEUED, detail=comment, lacks_node=True)
        return unschedulable(comment)
    if record.get("queue_type") == "R":
        several = len(indices(record.get("array_indices_remaining", ""))) > 1
        detail = f"in the routing queue {record.get('queue')}"
        return Report(State.QUEUED, detail=detail, unrouted=several)
    return Report(State.QUEUED, detail="" if comment.startswith("Job Array Began") else comment)


def _ending(record: _Record, host: str) -> Report:
    """Return the report on a job that has ended with an exit status of its own."""
    status = int(record["Exit_status"])
    if status == _OVER_WALLTIME:
        return Report(State.ENDED, host, reason=Reason.WALLTIME)
    if status in _OVER_MEMORY:
        return Report(
            State.ENDED, host, detail="over its memory limit", cause=causes.OVER_MEMORY_LIMIT
        )
    if status < 0:
        return Report(State.ENDED, host, detail=f"PBS ended it with code {status}")
    # After signal n, PBS gives 256 + n.
    return Report(State.ENDED, host, status - 128 if status > 256 else status)
