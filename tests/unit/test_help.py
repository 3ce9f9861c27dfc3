"""``help()`` on each public name explains its parameters, in numpydoc's form."""

import inspect
import re

import pytest

import dask_drmaa
from dask_drmaa import adaptive, jobqueue
from dask_drmaa.config import options
from dask_drmaa.display.usage import Usage
from dask_drmaa.jobqueue import settings
from dask_drmaa.pool import Pool

JOBQUEUE = [getattr(jobqueue, name) for name in jobqueue.__all__]
EXPORTS = [*(getattr(dask_drmaa, name) for name in dask_drmaa.__all__), *JOBQUEUE, Pool, Usage]
#: Members that serve Dask or the package itself. The manual does not list them.
INTERNAL = {"loop", "sync", "follow", "notice_stop", "job_cls", "worker_spec", "new_spec",
            "bounds_in_workers"}  # fmt: skip
BOUNDS = [f"{end}_{unit}" for end in ("minimum", "maximum") for unit in ("jobs", "cores", "memory")]


def entries(documented, section="Parameters"):
    """Return the type of each name that has an explanation in a section of the docstring."""
    found = re.search(rf"(?sm)^{section}\n-+\n(.*?)(\n\n|\Z)", inspect.getdoc(documented) or "")
    headings = re.findall(r"(?m)^(\S.*?)(?: : (.+))?\n {4}\S", found[1] if found else "")
    return {name.lstrip("*"): kind for names, kind in headings for name in names.split(", ")}


def members():
    """Yield the public methods and properties that this package defines for its classes."""
    for owner in [dask_drmaa.DRMAACluster, jobqueue.SLURMCluster, dask_drmaa.Adaptive, Pool, Usage]:
        ours = [base for base in owner.__mro__ if base.__module__.startswith("dask_drmaa.")]
        for name in sorted({name for base in ours for name in vars(base)} - INTERNAL):
            member = getattr(owner, name)
            if name[0] != "_" and (callable(member) or isinstance(member, property)):
                yield pytest.param(member, id=f"{owner.__name__}.{name}")


def extra_keywords(documented):
    """Return what ``documented`` takes in ``**keywords``, if its help must list that."""
    if documented in JOBQUEUE:
        return {*settings._CHECKS, *documented._checks, "config_name", "scheduler_cls", "keywords"}
    if documented in (dask_drmaa.DRMAACluster, dask_drmaa.SGECluster):
        return {*options.CHECKS, *options.SHORTCUTS}
    if documented is dask_drmaa.Adaptive:
        return set(adaptive._CHECKS)
    if documented.__name__ == "adapt" and "keywords" in inspect.signature(documented).parameters:
        return {*adaptive._CHECKS, *BOUNDS}
    return None


def parameters(documented):
    if inspect.isclass(documented) and issubclass(documented, Exception):
        return {"args"}
    # Adaptive takes further positional arguments only to refuse them with advice.
    names = inspect.signature(documented).parameters.keys() - {"self", "misplaced"}
    keywords = extra_keywords(documented)
    return names if keywords is None else (names - {"keywords"}) | keywords


def full_name(documented):
    return f"{documented.__module__}.{documented.__name__}"


@pytest.mark.parametrize(
    "documented", [*(pytest.param(export, id=full_name(export)) for export in EXPORTS), *members()]
)
def test_every_parameter_has_an_entry_and_every_entry_a_parameter(documented):
    assert inspect.getdoc(documented)
    if not isinstance(documented, property):
        explained = entries(documented)
        assert explained.keys() == parameters(documented)
        assert {name for name, kind in explained.items() if not kind} <= {"keywords", "overrides"}


def test_each_keyword_states_its_default():
    actual = {**vars(options.JobOptions()), **vars(options.ClusterOptions())}
    for name, kind in entries(dask_drmaa.DRMAACluster).items():
        stated = re.fullmatch(r".+, (?:optional|default (.+))", kind)
        assert stated, name
        if actual.get(name) and (name.endswith("_timeout") or name == "max_store"):
            assert options.CHECKS[name](stated[1].strip('"')) == actual[name], name
        elif isinstance(actual.get(name), int | str) and name != "silence_logs":
            assert stated[1].strip('"') == str(actual[name]), name


def test_usage_explains_its_attributes():
    assert entries(Usage, "Attributes").keys() == {*Usage.__annotations__, "pools"}
