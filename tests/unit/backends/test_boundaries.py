"""Only a batch system's own package, and jobqueue/, may know its name or its variables."""

import ast
import re

import pytest
from helpers import ROOT

PACKAGE = ROOT / "dask_drmaa"
OWN_PACKAGES = "slurm|gridengine|pbs|lsf|htcondor"
MAY_KNOW = rf"jobqueue/.*|backends/({OWN_PACKAGES})/.*|backends/local\.py"
NAME = rf"{OWN_PACKAGES}|pbspro|torque|sge|local"
VARIABLE = (
    r"(?<![A-Z_])((SLURMD?|SBATCH|SGE|PBS|LSB|LSF|PE|QRSH|_?CONDOR)_[A-Z]\w*|NSLOTS|JOB_ID\b)"
)
#: What each of these files may mention all the same.
EXCEPTIONS = {
    "backends/registry.py": {f"import {name}" for name in f"{OWN_PACKAGES}|local".split("|")},
    "cli/foreground.py": {"local"},  # the demo falls back to this machine
    "config/hints.py": set(NAME.split("|")),  # recognises keys of dask-jobqueue's configuration
    "cluster.py": {"gridengine"},  # SGECluster names its dialect
}


def mentions(source):
    """Return the systems' names, variables and packages in code, apart from docstrings."""
    nodes = list(ast.walk(ast.parse(source)))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    found = set()
    for node in nodes:
        if isinstance(node, ast.Constant) and node not in docstrings:
            text = str(node.value)
            found.update(match[0] for match in re.finditer(rf"^({NAME})$|{VARIABLE}", text))
        elif isinstance(node, ast.ImportFrom):
            words = [*(node.module or "").split("."), *(alias.name for alias in node.names)]
            names = [word for word in words if re.fullmatch(f"{OWN_PACKAGES}|local", word)]
            found.update(f"import {name}" for name in names)
    return found


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ("if site.dialect == 'local': pass", {"local"}),
        ("line = f'{a} ${{SLURM_NODEID}} $NSLOTS $DRMAA_JOB_ID'", {"SLURM_NODEID", "NSLOTS"}),
        ("from ..backends.pbs.session import records", {"import pbs"}),
        ("'''Like SLURM_CONF.'''  # or 'slurm'", set()),
    ],
)
def test_the_scan_sees_code_and_not_prose(source, found):
    assert mentions(source) == found


def test_shared_code_names_no_batch_system_and_none_of_their_variables():
    paths = {str(path.relative_to(PACKAGE)): path for path in PACKAGE.rglob("*.py")}
    assert "jobscript/script.py" in paths
    found = {
        name: mentions(path.read_text()) - EXCEPTIONS.get(name, set())
        for name, path in paths.items()
        if not re.fullmatch(MAY_KNOW, name)
    }
    assert {name: words for name, words in found.items() if words} == {}
