"""Grid Engine's commands, for what its libdrmaa cannot do."""

import re
import time
from collections.abc import Collection, Sequence
from xml.etree import ElementTree

from ...errors import UnreachableError
from ..jobs import Reason, Report, State, indices, spans, split_id
from ..requests import Site, Submission
from .commands import CommandSession, ask, run, unanswered, user

_EXPLAIN_AFTER_SECONDS = 3
_EXPLAIN_EVERY_SECONDS = 60


class GridEngineSession(CommandSession):
    list_command = "qstat"
    reports_endings = False
    # A job that cannot start then waits in the queue, where qstat can tell why.
    library_environment = {"SGE_DRMAA_ALLOW_JOB_ERROR_STATE": "1"}
    already_ended = "does not exist|already in del"

    def __init__(self) -> None:
        #: For each waiting array: when to ask next why it waits, and the last answer.
        self._reasons: dict[str, tuple[float, str]] = {}
        self._may_explain = True
        self.site = Site("drmaa", "gridengine")
        try:
            rows = [line.split() for line in ask("qconf", "-sc").splitlines()]
            names = run("qconf", "-spl").stdout.split()
            shown = run("qconf", *(word for name in names for word in ("-sp", name))).stdout
        except UnreachableError:
            return  # the dialect then asks the user for what it needs
        rules = re.findall(r"pe_name\s+(\S+).*?allocation_rule\s+(\S+)", shown, re.DOTALL)
        rows = [row for row in rows if len(row) > 5 and not row[0].startswith("#")]
        resources = {row[0]: row[5] for row in rows if row[4] != "NO"}
        environments = tuple(name for name, rule in rules if rule == "$pe_slots")
        self.site = Site("drmaa", "gridengine", environments=environments, resources=resources)

    def tag_option(self, submission: Submission) -> str:
        return f"-ac dask_drmaa={submission.tag}"

    def find(self, submission: Submission) -> list[str]:
        done = run("qstat", "-j", submission.template["jobName"])
        if done.returncode and "do not exist" not in done.stdout + done.stderr:
            raise unanswered(done)
        return [
            f"{block.split()[0]}.{index}"
            for block in done.stdout.split("job_number:")[1:]
            if re.search(rf"dask_drmaa={submission.tag}\b", block)
            for index in range(1, submission.count + 1)
        ]

    def states(self, job_ids: Sequence[str]) -> dict[str, Report]:
        """Of the jobs that are still in the queue."""
        try:
            listing = ElementTree.fromstring(ask("qstat", "-xml", "-s", "prs", "-u", user()))
        except ElementTree.ParseError as error:
            raise UnreachableError(f"qstat's answer cannot be read: {error}") from None
        if listing.find("job_info") is None:
            raise UnreachableError(f"qstat failed: {' '.join(''.join(listing.itertext()).split())}")

        wanted, arrays = set(job_ids), {split_id(job_id)[0] for job_id in job_ids}
        self._reasons = {array: self._reasons[array] for array in arrays & self._reasons.keys()}
        self._may_explain = True
        reports = {}
        for entry in listing.iter("job_list"):
            if (array := entry.findtext("JB_job_number", "")) in arrays:
                ids = wanted & {f"{array}.{i}" for i in indices(entry.findtext("tasks", ""))}
                if ids:
                    reports.update(dict.fromkeys(ids, self._report(array, entry)))
        return reports

    def _report(self, array: str, entry: ElementTree.Element) -> Report:
        code = entry.findtext("state", "")
        host = entry.findtext("queue_name", "").partition("@")[2] or None
        if "E" in code:
            error = re.search(r"error reason\s+\d*:\s*(.*)", run("qstat", "-j", array).stdout)
            detail = error[1] if error else "error state"
            return Report(State.HELD, reason=Reason.NEVER_CONNECTED, detail=detail)
        if "q" in code and "h" not in code:
            return Report(State.QUEUED, detail=self._why_queued(array))
        if set(code) & set("qsST"):
            return Report(State.HELD, host, detail="on hold" if "q" in code else "suspended")
        return Report(State.RUNNING, host)

    def _why_queued(self, array: str) -> str:
        """This costs the batch system a trial scheduling run, so it is asked sparingly."""
        now = time.monotonic()
        due, reason = self._reasons.setdefault(array, (now + _EXPLAIN_AFTER_SECONDS, ""))
        if now >= due and self._may_explain:
            self._may_explain = False
            lines = re.findall(r"(?m)^Job \d+ (.*)", run("qalter", "-w", "p", array).stdout)
            reason = "; ".join(list(dict.fromkeys(lines))[:3])
            self._reasons[array] = (now + _EXPLAIN_EVERY_SECONDS, reason)
        return reason

    def cancel_targets(self, job_ids: Sequence[str], whole: Collection[str]) -> list[str]:
        runs = spans(job_ids)
        return [f"{array}.{first}-{last}" for array in runs for first, last in runs[array]]
