"""The manual's reference is complete, and its links and commands are valid."""

import re
import shlex

import pytest
from helpers import ROOT

import dask_drmaa
from dask_drmaa.cli.arguments import parse
from dask_drmaa.config import options, template

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_command_line_examples_are_understood():
    lines = re.findall(r"(?m)^dask-drmaa (.*)", "".join(page.read_text() for page in PAGES))
    assert {parse(shlex.split(line))[0] for line in lines} == {
        "serve",
        "doctor",
        "start",
        "list",
        "status",
        "scale",
        "logs",
        "stop",
    }


def test_every_keyword_and_export_is_in_the_reference():
    reference = (ROOT / "docs/options.md").read_text()
    attributes = [name for name in template.CHECKS if not name.endswith("Limit")]
    names = [*options.CHECKS, *attributes, *dask_drmaa.__all__]
    assert [name for name in names if f"`{name}" not in reference] == []
    assert [name for name in options.CHECKS if name not in dask_drmaa.DRMAACluster.__doc__] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
