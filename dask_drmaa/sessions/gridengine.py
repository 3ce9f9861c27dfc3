"""Grid Engine's commands, for what its libdrmaa cannot do."""

from __future__ import annotations

import re
import time
from collections.abc import Collection, Sequence
from typing import Any
from xml.etree import ElementTree

from ..errors import SubmissionError, UnreachableError
from ..jobs import Reason, Report, State, indices, spans, split_id
from .base import Submission, ask, run, unanswered, user

_EXPLAIN_AFTER_SECONDS = 3
_EXPLAIN_EVERY_SECONDS = 60


class Commands:
    def __init__(self) -> None:
        #: For each waiting array: when to ask next why it waits, and the last answer.
        self._reasons: dict[str, tuple[float, str]] = {}
        self._may_explain = True

    def survey(self) -> dict[str, Any]:
        """The site's resources and parallel environments, as far as qconf will tell."""
        try:
            rows = [line.split() for line in ask("qconf", "-sc").splitlines()]
            names = run("qconf", "-spl").stdout.split()
            shown = run("qconf", *(word for name in names for word in ("-sp", name))).stdout
        except UnreachableError:
            return {}
        rules = re.findall(r"pe_name\s+(\S+).*?allocation_rule\s+(\S+)", shown, re.DOTALL)
        return {
            "resources": {
                row[0]: row[5]
                for row in rows
                if len(row) > 5 and not row[0].startswith("#") and row[4] != "NO"
            },
            "environments": tuple(name for name, rule in rules if rule == "$pe_slots"),
        }

    def mark(self, submission: Submission) -> str:
        return f"-ac dask_drmaa={submission.tag}"

    def complete(self, refusal: SubmissionError) -> None:
        """Grid Engine's refusals already say all there is."""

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
        """This costs the controller a trial scheduling run, so it is asked sparingly."""
        now = time.monotonic()
        due, reason = self._reasons.setdefault(array, (now + _EXPLAIN_AFTER_SECONDS, ""))
        if now >= due and self._may_explain:
            self._may_explain = False
            lines = re.findall(r"(?m)^Job \d+ (.*)", run("qalter", "-w", "p", array).stdout)
            reason = "; ".join(list(dict.fromkeys(lines))[:3])
            self._reasons[array] = (now + _EXPLAIN_EVERY_SECONDS, reason)
        return reason

    def terminate(self, job_ids: Sequence[str], whole: Collection[str]) -> None:
        ranges = [
            f"{array}.{first}-{last}"
            for array, runs in spans(job_ids).items()
            for first, last in runs
        ]
        done = run("qdel", *ranges)
        if done.returncode and not re.search(
            "does not exist|already in del", done.stdout + done.stderr
        ):
            raise unanswered(done)
