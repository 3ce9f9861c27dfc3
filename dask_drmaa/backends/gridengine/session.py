"""Grid Engine's commands, for what its libdrmaa cannot do."""

import contextlib
import math
import os
import pwd
import re
import shlex
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element, ParseError, SubElement, fromstring

from ...errors import UnreachableError
from ...utils import units
from ..dialect import read_clock
from ..jobs import PollResult, Reason, Report, State, indices, spans, split_id, unschedulable
from ..requests import ClusterTag, Site, Submission
from ..session import CommandSession, ask, run, user

_QUEUES_KEPT_SECONDS = 60


class _Queue(NamedTuple):
    """A queue on one host. A host that is down tells no memory."""

    slots: int
    memory: int | None
    walltime: float


class GridEngineSession(CommandSession):
    list_command = "qstat"
    reports_endings = False
    # A job that cannot start then waits in the queue, where qstat can tell why.
    library_environment = {"SGE_DRMAA_ALLOW_JOB_ERROR_STATE": "1"}
    already_ended = "does not exist|already in del"

    def __init__(self) -> None:
        self._explanations = Explanations(self._explain)
        #: By array: the tag of one whose id we were not given, or nothing if it is not ours.
        self._tags: dict[str, str] = {}
        #: By array: native options that Grid Engine was told not to check.
        self._unchecked: dict[str, str] = {}
        self._hosts: dict[str, _Queue] = {}
        self._hosts_read_at = -math.inf
        #: By array and queue: the queue's time limit when the jobs started.
        self._limits: dict[tuple[str, str], float] = {}
        warning = _filter_warning()
        self.site = Site("drmaa", "gridengine", warning=warning, searchable=not warning)
        try:
            rows = [line.split() for line in ask("qconf", "-sc").splitlines()]
            names = run("qconf", "-spl").stdout.split()
            shown = run("qconf", *(word for name in names for word in ("-sp", name))).stdout
        except UnreachableError:
            return  # the dialect then asks the user for what it needs
        fields = r"pe_name\s+(\S+).*?allocation_rule\s+(\S+).*?control_slaves\s+(\S+)"
        rules = re.findall(fields, shown, re.DOTALL)
        rows = [row for row in rows if len(row) > 5 and not row[0].startswith("#")]
        resources = {row[0]: row[5] for row in rows if row[4] != "NO"}
        narrow = tuple(name for name, rule, _ in rules if rule == "$pe_slots")
        wide = {name: rule for name, rule, tasks in rules if tasks == "TRUE" and name not in narrow}
        self.site = replace(
            self.site, environments=narrow, wide_environments=wide, resources=resources
        )

    def tag_option(self, submission: Submission) -> str:
        return f"-ac dask_drmaa={submission.tag}"

    def submitted(self, job_ids: Sequence[str], submission: Submission) -> None:
        if "-w n" in (native := submission.template["nativeSpecification"]):
            self._unchecked[split_id(job_ids[0])[0]] = native

    def cancel_targets(self, job_ids: Sequence[str], whole: Collection[str]) -> list[str]:
        runs = spans(job_ids)
        tasks = [f"{array}.{first}-{last}" for array in runs for first, last in runs[array]]
        return tasks + [plain for plain in runs if not runs[plain]]

    # Jobs

    def poll(self, job_ids: Sequence[str], tag: ClusterTag) -> PollResult:
        """Of the jobs that are still in the queue."""
        listing = _qstat("-r", "-s", "prs")
        for queue in listing.iter("Queue-List"):  # as with -f among the user's default options
            for entry in queue.iter("job_list"):
                SubElement(entry, "queue_name").text = queue.findtext("name")
        entries = [(it.findtext("JB_job_number", ""), it) for it in listing.iter("job_list")]
        known = {split_id(job_id)[0] for job_id in job_ids}
        marks = self._find_tags([each for each in entries if each[0] not in known], tag)
        entries = [(array, it) for array, it in entries if array in known or array in marks]

        self._limits = {at: limit for at, limit in self._limits.items() if at[0] in known}
        self._learn_limits(entries)
        queued = [array for array, it in entries if it.findtext("state") in ("qw", "Rq")]
        explained, reports = self._explanations.update(queued), {}
        failed = {array for array, it in entries if "E" in it.findtext("state", "")}
        errors = {array: _error_state(array) for array in failed}
        for array, entry in entries:
            ids = [f"{array}.{index}" for index in indices(entry.findtext("tasks", ""))] or [array]
            reports.update(dict.fromkeys(ids, self._report(array, entry, explained, errors)))
        return PollResult(reports, marks)

    def _find_tags(self, entries: list[tuple[str, Element]], tag: ClusterTag) -> dict[str, str]:
        """The listing shows no tags, so each array that may be ours is looked at once."""
        arrays = {array for array, it in entries if it.findtext("JB_name") in tag.job_names}
        if new := arrays - self._tags.keys():
            for block in run("qstat", "-j", ",".join(new)).stdout.split("job_number:")[1:]:
                self._tags[block.split()[0]] = tag.find(block.partition("dask_drmaa=")[2])
        self._tags = {array: self._tags[array] for array in arrays & self._tags.keys()}
        return {array: found for array, found in self._tags.items() if found}

    def _report(
        self, array: str, entry: Element, explained: dict[str, Report], errors: dict[str, Report]
    ) -> Report:
        code, queue = entry.findtext("state", ""), entry.findtext("queue_name", "")
        host = queue.partition("@")[2] or None
        if "d" in code:
            return Report(State.RUNNING, host, detail="cancelled", ending=True)
        if "E" in code:
            return errors[array]
        if "q" in code:
            held = Report(State.HELD, detail="on hold")
            return held if "h" in code else explained.get(array, Report(State.QUEUED))
        if set(code) & set("sST"):
            return Report(State.HELD, host, detail="suspended", suspended=True)
        walltime = min(self._limits.get((array, queue), math.inf), _time_limit(entry))
        slots = int(entry.findtext("granted_pe") or entry.findtext("slots", "1"))
        limit = walltime if walltime < math.inf else None
        return Report(State.RUNNING, host, walltime=limit, cores=slots)

    def _learn_limits(self, entries: list[tuple[str, Element]]) -> None:
        places = {(array, name) for array, it in entries if (name := it.findtext("queue_name"))}
        if new := places - self._limits.keys():
            started = {array for array, _ in self._limits}
            if any(array not in started for array, _ in new):  # the limit may just have changed
                self._hosts.clear()
            with contextlib.suppress(UnreachableError):  # the next survey asks again
                hosts = self._queues_on_hosts()
                self._limits |= {it: hosts[it[1]].walltime for it in new if it[1] in hosts}

    # Why they wait

    def _explain(self, job_id: str) -> Report:
        """This costs the batch system a trial scheduling run."""
        if objection := self._check(self._unchecked.pop(job_id, "")):
            return unschedulable(self.with_queues(objection))
        return Report(State.QUEUED, detail=_reasons(run("qalter", "-w", "p", job_id).stdout))

    def _check(self, native: str) -> str:
        """Grid Engine's own check, without the measured values that it would stumble over."""
        if not (asked := re.search(r"\b(\w+_free)=([\w.]+)", native)):
            return ""
        with contextlib.suppress(UnreachableError):
            sizes = [queue.memory or math.inf for queue in self._queues_on_hosts().values()]
            too_much = (units.read_size(asked[2]) or 0) > max(sizes, default=math.inf)
            if too_much and asked[1] == "mem_free":
                return f"no node has {asked[0]}"
        item = re.escape(asked[0])
        options = shlex.split(re.sub(rf"-l {item}(?!,)|,{item}|{item},", "", native))
        trial = run("qsub", *options, "-w", "v", "-b", "y", "true")
        words = trial.stdout + trial.stderr
        never = "no suitable queues" in words and "unknown resource" not in words
        return (_reasons(words) or "no suitable queues") if never else ""

    # Queues

    def queues(self) -> dict[str, str]:
        largest = sorted(self._queues_on_hosts().items(), key=lambda pair: pair[1].slots)
        return {
            name.partition("@")[0]: f"{it.slots} slots"
            + (f", {units.mebibytes(it.memory)} MiB" if it.memory else "")
            + (f", time limit {units.clock(it.walltime)}" if it.walltime < math.inf else "")
            for name, it in largest
        }

    def _queues_on_hosts(self) -> dict[str, _Queue]:
        if not self._hosts or time.monotonic() > self._hosts_read_at + _QUEUES_KEPT_SECONDS:
            self._hosts = {
                each.findtext("name", ""): _Queue(
                    int(each.findtext("slots_total", "0")),
                    units.read_size(each.findtext("resource[@name='mem_total']", "")),
                    _time_limit(each),
                )
                for each in _qstat("-s", "r", "-F", "mem_total,h_rt,s_rt").iter("Queue-List")
            }
            self._hosts_read_at = time.monotonic()
        return self._hosts


def _qstat(*options: str) -> Element:
    try:
        listing = fromstring(ask("qstat", "-xml", "-u", user(), *options))
    except ParseError as error:
        raise UnreachableError(f"qstat's answer cannot be read: {error}") from None
    if listing.find("job_info") is None:
        raise UnreachableError(f"qstat failed: {' '.join(''.join(listing.itertext()).split())}")
    return listing


def _error_state(array: str) -> Report:
    error = re.search(r"error reason\s+\d*:\s*(.*)", run("qstat", "-j", array).stdout)
    detail = error[1] if error else "error state"
    return Report(State.HELD, reason=Reason.NEVER_CONNECTED, detail=detail)


def _time_limit(element: Element) -> float:
    """Of a job's request, or of a queue. The latter may be given as ``D:H:M:S``."""
    limits = []
    for each in element:
        if each.get("name") in ("h_rt", "s_rt") and each.tag != "soft_request":
            *days, clock = (each.text or "").split(":", (each.text or "").count(":") // 3)
            limits.append(86400 * sum(map(int, days)) + (read_clock(clock) or 0))
    return min(filter(None, limits), default=math.inf)


def _reasons(verdict: str) -> str:
    return "; ".join(list(dict.fromkeys(re.findall(r"\bJob \d+ (.*)", verdict)))[:3])


def _filter_warning() -> str:
    """qstat takes default options from two files, and has no flag to leave them out."""
    cell = Path(os.environ.get("SGE_ROOT", ""), os.environ.get("SGE_CELL", "default"))
    for path in (cell / "common/sge_qstat", Path(pwd.getpwuid(os.getuid()).pw_dir, ".sge_qstat")):
        with contextlib.suppress(OSError):
            options = re.sub("#.*", "", path.read_text(errors="replace"))
            if match := re.search(r"(?<!\S)-(q|l|pe|U|qs|j|g\s+c)(?!\S)", options):
                return (
                    f"The option {match[0]} in {path} could hide jobs from qstat, so libdrmaa is "
                    "asked about each. Without it, failures would be noticed sooner."
                )
    return ""


_FIRST_SECONDS = 3
#: Between two requests, once every array has had its first.
_REPEAT_SECONDS = 120


class Explanations:
    """One job stands for its whole array."""

    def __init__(self, explain: Callable[[str], Report]) -> None:
        self._explain = explain
        #: For each array: when to ask next, and the last answer.
        self._arrays: dict[str, tuple[float, Report]] = {}

    def update(self, queued: Iterable[str]) -> dict[str, Report]:
        """For the array of each of these jobs. It asks about one at most."""
        now, examples = time.monotonic(), {split_id(job_id)[0]: job_id for job_id in queued}
        new = now + _FIRST_SECONDS, Report(State.QUEUED)
        arrays = self._arrays = {array: self._arrays.get(array, new) for array in examples}
        first = min(arrays, key=lambda array: arrays[array][0], default=None)
        if first and arrays[first][0] <= now:
            last = max(now, *(due for due, _ in arrays.values()))
            arrays[first] = last + _REPEAT_SECONDS, self._explain(examples[first])
        return {array: report for array, (_, report) in arrays.items()}
