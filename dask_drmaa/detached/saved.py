"""What a detached cluster has on disk while no scheduler runs. No Dask is imported.

While work is owed, the cluster's log directory has a **saved directory** with the journal, the
store and the cluster's keywords. When that is deleted, a last report takes its place.
"""

import contextlib
import os
import shutil
import time
from pathlib import Path
from typing import Any

from ..backends.keeper import ledger
from ..store import journal
from ..store.journal import Contents, Tables
from ..utils import atomic, report_files
from ..utils.output import counted
from . import records
from .records import Record

_REPORT_FILE, _REPORT_FORMAT = "report.json", 1
#: The directory, among the records, with a link to the last report of each name.
_LAST_REPORTS = ".reports"
#: This file asks the next scheduler to run the failed tasks again.
_RETRY_FILE, NEW_CODE = "retry", b"new code"
#: The tables whose sizes the journal notes, so that a reader can tell what damage has cost.
COUNTED_TABLES = {
    "tasks": "tasks",
    "results": "stored results",
    "datasets": "published datasets",
    "fired": "calls of fire_and_forget",
    "sources": "pinned source files, which are read from disk instead",
}


def directory(record: Record) -> Path:
    return Path(record.log_directory, journal.DIRECTORY)


def journal_path(record: Record) -> Path:
    return directory(record) / "journal"


def can_resume(record: Record) -> bool:
    """Return whether a cluster has ended, and has left work or results."""
    return record.cleaned_up and bool(record.log_directory) and journal_path(record).exists()


def read(record: Record) -> Contents:
    """Return the journal, which is empty if there is none, after any retry that was asked for."""
    try:
        contents = journal.read(journal_path(record))
    except FileNotFoundError:
        return Contents(journal.empty(), [], 0)
    if retry_request(record) is not None:
        contents.tables["failures"].clear()
        if progress := contents.tables["cluster"].get("progress"):
            counts, forgotten = progress["tasks"], progress["forgotten_failed"]
            counts.update(
                pending=counts["pending"] + counts["failed"] - forgotten, failed=forgotten
            )
    return contents


def ask_for_retry(record: Record, with_new_code: bool) -> int:
    """Ask the next scheduler to run the failed tasks again, and return their number."""
    if not (path := journal_path(record)).exists():
        return 0
    request = NEW_CODE if with_new_code else retry_request(record) or b""
    atomic.write(directory(record) / _RETRY_FILE, request, durable=True)
    return len(journal.read(path).tables["failures"])


def retry_request(record: Record) -> bytes | None:
    """Return None if no retry is asked for, ``NEW_CODE`` for one with edits, or else b""."""
    path = directory(record) / _RETRY_FILE
    return path.read_bytes() if path.exists() else None


def clear_retry(record: Record) -> None:
    (directory(record) / _RETRY_FILE).unlink(missing_ok=True)


def summary(record: Record) -> dict[str, Any]:
    """Return the record's own summary, with the ``size`` in bytes of the journal and the store."""
    total = 0
    for path in [journal_path(record), *(directory(record) / ledger.STORE).glob("*")]:
        with contextlib.suppress(OSError):
            total += path.stat().st_size
    if not record.cleaned_up:
        return {**record.summary(), "size": total}
    gone = {"workers": 0, "jobs": 0, "scheduler": "none"}
    gone |= dict.fromkeys(("host", "pid", "job_id", "address"))
    state = "saved" if can_resume(record) else "ended"
    return {**record.summary(), **gone, "state": state, "size": total}


def describe_damage(record: Record, contents: Contents) -> str:
    """Return an account of what the journal has lost, or nothing if it is whole."""
    tables, path = contents.tables, journal_path(record)
    lines = []
    if contents.damage:
        written = tables["cluster"].get("progress", {}).get("sizes", {})
        intact = {name: len(tables[name]) for name in COUNTED_TABLES}
        intact["tasks"] = sum(graph in tables["graphs"] for graph, _ in tables["tasks"].values())
        lost = [
            f"{missing:,} of its {words}"
            for name, words in COUNTED_TABLES.items()
            if (missing := written.get(name, 0) - intact[name]) > 0
        ]
        nbytes, offset = sum(size for _, size in contents.damage), contents.damage[0][0]
        lines += [
            f"The journal {path} has {counted(nbytes, 'damaged byte')}, from byte {offset:,}. "
            + (
                f"It has lost {', and '.join(lost)}. A lost result is computed again. A "
                "lost task that is still needed fails, and must be submitted again."
                if lost
                else "No task, result or dataset is missing, but some tasks may run again."
            )
        ]
    if contents.torn_bytes:
        lines += [
            f"The last {counted(contents.torn_bytes, 'byte')} of the journal {path} cannot be "
            "read, as when a scheduler is killed while it writes. Tasks that finished in that "
            "moment run again, and work that was submitted in it is lost."
        ]
    return "\n".join(lines)


# Reports


def report(record: Record) -> dict[str, Any] | None:
    """Return the report of a cluster without a scheduler, or None if it has had no task."""
    if not record.log_directory:
        return None
    if journal_path(record).exists():
        return _report_from(record, read(record))
    return report_files.read(Path(record.log_directory, _REPORT_FILE), _REPORT_FORMAT)


def _report_from(record: Record, contents: Contents) -> dict[str, Any]:
    tables, cluster = contents.tables, contents.tables["cluster"]
    published = {key for keys, _ in tables["datasets"].values() for key in keys}
    plain_datasets = sum(not keys for keys, _ in tables["datasets"].values())
    progress = cluster.get("progress", {})
    # The scheduler's own count includes results that are not stored, but may be seconds old.
    results_noted = 0 if contents.damage else progress.get("results", 0)
    counts = {"done": 0, "failed": 0, "running": 0, "pending": 0, **progress.get("tasks", {})}
    counts.update(pending=counts["pending"] + counts["running"], running=0)
    warnings = [f"{date} {text}" for date, text in cluster.get("warnings", ((), 0))[0]]
    return {
        "name": record.name,
        "ending": record.ending,
        "log": record.log,
        "tasks": counts,
        "results": max(results_noted, plain_datasets + len(published & tables["results"].keys())),
        "failures": [failure for _, failure, *_ in tables["failures"].values()],
        "usage": cluster.get("usage", {}).get("report"),
        "warnings": [*warnings, *filter(None, [describe_damage(record, contents)])],
    }


def describe(report: dict[str, Any]) -> str:
    """Return the results and the unfinished tasks in a report, in words."""
    results, unfinished = report["results"], report["tasks"]["pending"]
    return f"{counted(results, 'published result')} and {counted(unfinished, 'unfinished task')}"


def last_report(name: str) -> dict[str, Any] | None:
    """Return the report of the last cluster with this name that has been stopped."""
    return report_files.read(records.root() / _LAST_REPORTS / records.checked(name), _REPORT_FORMAT)


# Deleting


def discard_unless_owed(record: Record) -> None:
    """Delete the saved directory of a cluster that has ended, unless it has work or results.

    After a shutdown it is deleted whatever it has.
    """
    if record.ending == records.SHUT_DOWN:
        discard(record)
        return
    with contextlib.suppress(OSError, ValueError):  # what cannot be read is left
        contents = read(record) if record.log_directory else None
        if contents and not (
            _has_owed_work(contents.tables) or contents.damage or contents.torn_bytes
        ):
            discard(record)


def _has_owed_work(tables: Tables) -> bool:
    return bool(tables["datasets"] or tables["fired"] or tables["awaited"])


def discard(record: Record) -> None:
    """Delete the journal and the store, and leave a last report."""
    if not record.log_directory:
        return
    with contextlib.suppress(OSError):  # a full disk must not keep the space from being freed
        if journal_path(record).exists():
            _write_report(record, _report_from(record, read(record)))
    journal_path(record).unlink(missing_ok=True)
    ledger.delete_store((directory(record) / ledger.STORE).resolve())
    shutil.rmtree(directory(record), ignore_errors=True)


def _write_report(record: Record, report: dict[str, Any]) -> None:
    if not (any(report["tasks"].values()) or report["results"]):
        return
    path = Path(record.log_directory, _REPORT_FILE)
    report_files.write(path, _REPORT_FORMAT, {"time": time.strftime("%F %X"), **report})
    link = records.root() / _LAST_REPORTS / record.name
    link.parent.mkdir(0o700, exist_ok=True)
    link.unlink(missing_ok=True)
    os.symlink(path, link)
