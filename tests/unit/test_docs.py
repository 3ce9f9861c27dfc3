"""The manual's reference is complete, and its links and commands are valid."""

import re
import shlex

import pytest
from helpers import ROOT

import dask_drmaa
from dask_drmaa.cli import group
from dask_drmaa.config import options, template

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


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


def listed_under(heading):
    """Return the names in the first column of the tables in one section of the reference."""
    sections = re.split(r"(?m)^#+ (.*)\n", (ROOT / "docs/options.md").read_text())
    cells = re.findall(r"(?m)^\| (.*?) \|", sections[sections.index(heading) + 1])
    return sorted(re.findall(r"`(\w+)(?:\([^`]*\))?`", " ".join(cells)))


CLUSTER_KEYWORDS = [*options.CHECKS, *options.SHORTCUTS, "asynchronous", "loop"]
REFERENCE = {
    "Keywords of a job": options.JOB_CHECKS,
    "Keywords of the cluster": set(CLUSTER_KEYWORDS) - set(options.JOB_CHECKS),
    # The attributes for time limits are refused.
    "The template": [name for name in template.CHECKS if not name.endswith("Limit")],
    "Other exports": set(dask_drmaa.__all__) - {"DRMAACluster"},
}


@pytest.mark.parametrize("heading", REFERENCE)
def test_the_reference_lists_exactly_the_names_that_exist(heading):
    assert listed_under(heading) == sorted(REFERENCE[heading])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
