"""A session through qstat, qconf and qdel, for what Grid Engine's libdrmaa cannot do."""

import contextlib
import itertools
import math
import os
import pwd
import re
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element, ParseError, SubElement, fromstring

from ...errors import UnreachableError
from ...utils import units
from ..commands import check_output, run, user
from ..jobs import PollResult, Reason, Report, State, indices, unknown_state, unschedulable
from ..options import read_clock
from ..requests import ClusterTag, Site, Submission
from ..session import CommandSession, task_ids
from .dialect import GridEngine, SiteConfig

_QUEUES_KEPT_SECONDS = 60
#: How long an array waits before we ask why, and the pause between any later questions.
_FIRST_SECONDS = 3
_REPEAT_SECONDS = 120


class _Queue(NamedTuple):
    """A queue on one host. The memory is unknown while the host is down."""

    slots: int
    memory: int | None
    walltime: float


class GridEngineSession(CommandSession):
    """Lists and cancels libdrmaa's jobs. It submits only through the user's own command."""

    dialect_class = GridEngine
    reports_endings = False
    no_answer = "commlib error|unable to (contact|send message to) qmaster|failed receiving gdi"
    refused = "Unable to run job|qsub: "
    already_ended = "does not exist|already in del"

    def __init__(self) -> None:
        self._explanations = Explanations(self._explain)
        #: By the id of an unknown array that has one of our job names: its tag, or "" if not ours.
        self._tags: dict[str, str] = {}
        #: By array id: native options that Grid Engine was told not to check at submission.
        self._unchecked: dict[str, Sequence[str]] = {}
        self._hosts: dict[str, _Queue] = {}
        self._hosts_read_at = -math.inf
        #: By array and queue: the queue's time limit when the jobs started.
        self._limits: dict[tuple[str, str], float] = {}
        warning = _filter_warning()
        self.site = Site("drmaa", "gridengine", warning=warning, searchable=not warning)
        try:
            rows = [line.split() for line in check_output("qconf", "-sc").splitlines()]
            has_hosts = "no execution host" not in run("qconf", "-sel").stderr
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
        self.site = replace(self.site, config=SiteConfig(narrow, wide, resources, has_hosts))

    def tag_option(self, submission: Submission) -> str:
        return f"-ac dask_drmaa={submission.tag}"

    def write_script(self, submission: Submission) -> Path:
        # A queue's own shell may be csh.
        directives = "-S /bin/bash", *submission.directives
        return super().write_script(replace(submission, directives=directives))

    def submitted_ids(self, stdout: str, submission: Submission) -> list[str]:
        answer = re.search(r"(?m)^(?:Your job(?:-array)? )?(\d+)(\.[\d:-]+)?( \(|$)", stdout)
        return task_ids(answer[1], "{}.{}", submission) if answer else []

    def submitted(self, job_ids: Sequence[str], submission: Submission) -> None:
        if ("-w", "n") in itertools.pairwise(submission.native_arguments):
            self._unchecked[self.id_format.parse(job_ids[0]).array] = submission.native_arguments

    def cancel_targets(self, job_ids: Sequence[str], whole_arrays: Collection[str]) -> list[str]:
        runs = self.id_format.spans(job_ids)
        tasks = [f"{array}.{first}-{last}" for array in runs for first, last in runs[array]]
        return tasks + [plain for plain in runs if not runs[plain]]

    # Jobs

    def poll(self, job_ids: Sequence[str], tag: ClusterTag) -> PollResult:
        """Report on the jobs that are still in the queue. qstat does not show ended ones."""
        submitted = set(self._unchecked)  # read first, since qstat may miss a later submission
        listing = _qstat("-r", "-s", "prs")
        for queue in listing.iter("Queue-List"):  # as with -f among the user's default options
            for entry in queue.iter("job_list"):
                SubElement(entry, "queue_name").text = queue.findtext("name")
        entries = [(job.findtext("JB_job_number", ""), job) for job in listing.iter("job_list")]
        known = self.id_format.arrays(job_ids)
        tags = self._find_tags([(array, job) for array, job in entries if array not in known], tag)
        entries = [(array, job) for array, job in entries if array in known or array in tags]

        for ended in submitted.difference(known, tags):
            del self._unchecked[ended]
        self._limits = {key: limit for key, limit in self._limits.items() if key[0] in known}
        self._learn_limits(entries)
        queued = [array for array, job in entries if job.findtext("state") in ("qw", "Rq")]
        explained, reports = self._explanations.update(queued), {}
        failed = {array for array, job in entries if "E" in job.findtext("state", "")}
        errors = {array: _error_state(array) for array in failed}
        for array, entry in entries:
            ids = [f"{array}.{index}" for index in indices(entry.findtext("tasks", ""))] or [array]
            reports.update(dict.fromkeys(ids, self._report(array, entry, explained, errors)))
        return PollResult(reports, tags)

    def _find_tags(self, entries: list[tuple[str, Element]], tag: ClusterTag) -> dict[str, str]:
        """Return the tags of those arrays that are ours.

        qstat's list shows no tags, so each array with one of our job names is looked at once.
        """
        arrays = {array for array, job in entries if job.findtext("JB_name") in tag.job_names}
        if new := arrays - self._tags.keys():
            for block in run("qstat", "-j", ",".join(new)).stdout.split("job_number:")[1:]:
                self._tags[block.split()[0]] = tag.find(block.partition("dask_drmaa=")[2])
        self._tags = {array: self._tags[array] for array in arrays & self._tags.keys()}
        return {array: found for array, found in self._tags.items() if found}

    def _report(
        self, array: str, entry: Element, explained: dict[str, Report], errors: dict[str, Report]
    ) -> Report:
        """Translate an entry of qstat's list into a report."""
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
        if not set(code) & set("rt"):
            return unknown_state(code)
        walltime = min(self._limits.get((array, queue), math.inf), _time_limit(entry))
        slots = int(entry.findtext("granted_pe") or entry.findtext("slots", "1"))
        limit = walltime if walltime < math.inf else None
        return Report(State.RUNNING, host, walltime=limit, cores=slots)

    def _learn_limits(self, entries: list[tuple[str, Element]]) -> None:
        """Note the time limit of each queue in which jobs have newly started."""
        places = {(array, name) for array, job in entries if (name := job.findtext("queue_name"))}
        if new := places - self._limits.keys():
            started = {array for array, _ in self._limits}
            if any(array not in started for array, _ in new):  # the limit may just have changed
                self._hosts.clear()
            with contextlib.suppress(UnreachableError):  # the next poll asks again
                hosts = self._queues_on_hosts()
                self._limits |= {key: hosts[key[1]].walltime for key in new if key[1] in hosts}

    # Why jobs wait

    def _explain(self, array: str) -> Report:
        """Ask why an array is queued. This costs the batch system a trial scheduling run."""
        if not (GridEngine(self.site).config.has_hosts or self._queues_on_hosts()):
            return Report(State.QUEUED, detail="no queue has a host", lacks_node=True)
        if objection := self._check(self._unchecked.pop(array, ())):
            return unschedulable(self.with_queues(objection))
        return Report(State.QUEUED, detail=_reasons(run("qalter", "-w", "p", array).stdout))

    def _check(self, arguments: Sequence[str]) -> str:
        """Return why a request can never run, or "".

        This is the check that was turned off at submission. It leaves out the request for a
        measured value such as mem_free, for which Grid Engine would find no queue.
        """
        if not (asked := re.search(r"\b(\w+_free)=([\w.]+)", " ".join(arguments))):
            return ""
        with contextlib.suppress(UnreachableError):
            sizes = [queue.memory or math.inf for queue in self._queues_on_hosts().values()]
            too_much = (units.read_size(asked[2]) or 0) > max(sizes, default=math.inf)
            if too_much and asked[1] == "mem_free":
                return f"no node has {asked[0]}"
        options: list[str] = []
        for word in arguments:
            if word == asked[0]:
                options.pop()  # its -l asks for nothing else
            else:
                options.append(",".join(item for item in word.split(",") if item != asked[0]))
        trial = run("qsub", *options, "-w", "v", "-b", "y", "true")
        words = trial.stdout + trial.stderr
        never = "no suitable queues" in words and "unknown resource" not in words
        return (_reasons(words) or "no suitable queues") if never else ""

    # Queues

    def queues(self) -> dict[str, str]:
        largest = sorted(self._queues_on_hosts().items(), key=lambda pair: pair[1].slots)
        return {
            name.partition("@")[0]: f"{queue.slots} slots"
            + (f", {units.mebibytes(queue.memory)} MiB" if queue.memory else "")
            + (f", time limit {units.hms(queue.walltime)}" if queue.walltime < math.inf else "")
            for name, queue in largest
        }

    def _queues_on_hosts(self) -> dict[str, _Queue]:
        """Return each ``queue@host``, from a cache that lasts a minute."""
        if not self._hosts or time.monotonic() > self._hosts_read_at + _QUEUES_KEPT_SECONDS:
            self._hosts = {
                child.findtext("name", ""): _Queue(
                    int(child.findtext("slots_total", "0")),
                    units.read_size(child.findtext("resource[@name='mem_total']", "")),
                    _time_limit(child),
                )
                for child in _qstat("-s", "r", "-F", "mem_total,h_rt,s_rt").iter("Queue-List")
            }
            self._hosts_read_at = time.monotonic()
        return self._hosts


def _qstat(*options: str) -> Element:
    """Run qstat for the user's jobs, and parse its XML."""
    try:
        listing = fromstring(check_output("qstat", "-xml", "-u", user(), *options))
    except ParseError as error:
        raise UnreachableError(f"qstat's answer cannot be read: {error}") from None
    if listing.find("job_info") is None:
        raise UnreachableError(f"qstat failed: {' '.join(''.join(listing.itertext()).split())}")
    return listing


def _error_state(array: str) -> Report:
    """Return the report on an array in the state Eqw, with the reason that qstat gives."""
    error = re.search(r"error reason\s+\d*:\s*(.*)", run("qstat", "-j", array).stdout)
    detail = error[1] if error else "error state"
    return Report(State.HELD, reason=Reason.NEVER_CONNECTED, detail=detail)


def _time_limit(element: Element) -> float:
    """Return the time limit of a job or of a queue, whose limit may be given as ``D:H:M:S``."""
    limits = []
    for child in element:
        if child.get("name") in ("h_rt", "s_rt") and child.tag != "soft_request":
            *days, clock = (child.text or "").split(":", (child.text or "").count(":") // 3)
            limits.append(86400 * sum(map(int, days)) + (read_clock(clock) or 0))
    return min(filter(None, limits), default=math.inf)


def _reasons(verdict: str) -> str:
    """Return the first three distinct reasons in the output of ``-w p`` or ``-w v``."""
    return "; ".join(list(dict.fromkeys(re.findall(r"\bJob \d+ (.*)", verdict)))[:3])


def _filter_warning() -> str:
    """Return a warning if a default option could hide jobs from qstat, or else "".

    qstat takes default options from two files, and has no flag to ignore them.
    """
    cell = Path(os.environ.get("SGE_ROOT", ""), os.environ.get("SGE_CELL", "default"))
    for path in (cell / "common/sge_qstat", Path(pwd.getpwuid(os.getuid()).pw_dir, ".sge_qstat")):
        with contextlib.suppress(OSError):
            options = re.sub("#.*", "", path.read_text(errors="replace"))
            if match := re.search(r"(?<!\S)-(q|l|pe|U|qs|j|g\s+c)(?!\S)", options):
                return (
                    f"The option {match[0]} in {path} could hide jobs from qstat, so jobs are "
                    "polled one by one through libdrmaa. Remove it to have failures noticed sooner."
                )
    return ""


class Explanations:
    """Asks why arrays are queued, at a rate that spares the batch system, and keeps the answers."""

    def __init__(self, explain: Callable[[str], Report]) -> None:
        self._explain = explain
        #: For each array: when to ask next, and the last answer.
        self._arrays: dict[str, tuple[float, Report]] = {}

    def update(self, queued: Iterable[str]) -> dict[str, Report]:
        """Return a report on each of these arrays, after asking about one of them at most."""
        now = time.monotonic()
        new = now + _FIRST_SECONDS, Report(State.QUEUED)
        arrays = self._arrays = {array: self._arrays.get(array, new) for array in queued}
        first = min(arrays, key=lambda array: arrays[array][0], default=None)
        if first and arrays[first][0] <= now:
            last = max(now, *(due for due, _ in arrays.values()))
            arrays[first] = last + _REPEAT_SECONDS, self._explain(first)
        return {array: report for array, (_, report) in arrays.items()}
