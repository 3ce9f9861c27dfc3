"""The manual's reference is complete, and its links and commands are valid."""

import ast
import re
import shlex

import pytest
from helpers import ROOT

import dask_drmaa
from dask_drmaa import jobqueue
from dask_drmaa.backends.slurm.dialect import Slurm
from dask_drmaa.cli import group
from dask_drmaa.config import template
from dask_drmaa.control import placement
from dask_drmaa.state import walltime
from dask_drmaa.state.jobs import Job, JobArray

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")), ROOT / "CHANGELOG.md"]


def command_of(line):
    """Parse a command line without running it, and return the command's name."""
    name, *arguments = group.with_command_name(shlex.split(line))
    group.commands[name].make_context(name, arguments)
    return name


def test_command_line_examples_are_understood():
    lines = re.findall(r"(?m)^dask-drmaa (.*)", "".join(page.read_text() for page in PAGES))
    assert {command_of(line) for line in lines} == {
        "serve",
        "doctor",
        "start",
        "list",
        "status",
        "scale",
        "logs",
        "failures",
        "retry",
        "resume",
        "stop",
    }


def test_the_reference_has_each_export_and_each_attribute_of_the_template():
    reference = "".join(page.read_text() for page in ROOT.glob("docs/reference/*.md"))
    documented = set(re.findall(r"(?m)^\.\. auto\w+:: dask_drmaa\.([\w.]+)", reference))
    assert documented >= {
        *dask_drmaa.__all__,
        *(f"jobqueue.{name}" for name in jobqueue.__all__ if "Cluster" in name),
    }

    table = (
        (ROOT / "docs/details/options.md").read_text().split("## The template")[1].split("##")[0]
    )
    listed = re.findall(r"`(\w+)`", " ".join(re.findall(r"(?m)^\| (.*?) \|", table)))
    # The attributes for time limits are refused.
    assert sorted(listed) == sorted(name for name in template.CHECKS if not name.endswith("Limit"))


def test_each_message_in_troubleshooting_is_one_that_the_package_has():
    trees = (ast.parse(path.read_text()) for path in ROOT.glob("dask_drmaa/**/*.py"))
    nodes = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    texts = "\n".join(node.value for node in nodes if isinstance(node.value, str))
    quoted = re.findall(r'(?m)^\| "(.*?)"', (ROOT / "docs/troubleshooting.md").read_text())
    assert len(quoted) > 30
    assert [message for message in quoted if message not in texts] == []


def test_the_pages_that_a_newcomer_reads_stay_short():
    pages = [*ROOT.glob("docs/guides/*.md"), ROOT / "docs/quick-start.md", ROOT / "docs/jobs.md"]
    assert sum(len(page.read_text().split()) for page in pages) < 9000


def test_the_example_in_minutes_is_what_happens():
    array = JobArray(walltime=7200, id_format=Slurm.id_format)
    jobs = [Job(array, started_at=0, connected_at=0, job_id=f"7_{n}") for n in range(200)]
    plans = [walltime.handover(job, queue_wait=600, longest_task=240) for job in jobs]

    def minutes(times):
        return f"| {min(times) / 60:.0f} to {max(times) / 60:.0f} |"

    page = (ROOT / "docs/jobs.md").read_text()
    assert f"{minutes([plan.request_at for plan in plans])} Its successor is submitted" in page
    assert f"{minutes([plan.drain_at for plan in plans])} If the successor is late" in page
    assert f"interrupted at minute {walltime.evacuation_time(jobs[0]) / 60:.0f}." in page
    assert f"up to {placement._seconds_while_fresh(jobs[0]) // 60:.0f} minutes is safe" in page
    fresh = [Job(JobArray(walltime=3600 * hours), started_at=0) for hours in (1, 2, 12)]
    short, usual, long = (int(placement._seconds_while_fresh(job) / 60) for job in fresh)
    assert f"| {short} min | {usual} min | {long // 60} h {long % 60} min |" in page


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
