"""The manual's examples run."""

import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import dask.config
import pytest
import yaml
from cells import wait_until
from helpers import ROOT

import dask_drmaa
from dask_drmaa.config import defaults
from dask_drmaa.jobqueue import SLURMCluster

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def blocks(language):
    return [
        pytest.param(block, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, block in enumerate(
            re.findall(rf"(?s)```{language}\n(.*?)```", page.read_text())
        )
    ]


def outcome(driver):
    _, errors = driver.communicate(timeout=120)
    return driver.returncode, errors


def block_with(language, text):
    [block] = [it.values[0] for it in blocks(language) if text in it.values[0]]
    return block


PROGRAMS = [it for it in blocks("python") if 'backend="allocation"' not in it.values[0]]
FOR_SLURM = [it for it in PROGRAMS if re.search("gpus=|nodes=", it.values[0])]


@pytest.mark.parametrize("block", [it for it in PROGRAMS if it not in FOR_SLURM])
def test_python_examples_run_without_noise(system, block):
    assert outcome(system.driver(block)) == (0, "")


@pytest.mark.on("slurm")
@pytest.mark.parametrize("block", FOR_SLURM)
def test_examples_with_gpus_or_nodes_run_without_noise(system, block):
    assert outcome(system.driver(block)) == (0, "")


@pytest.mark.on("slurm")
def test_the_batch_script_runs_its_program_in_the_allocation(system, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    Path("analysis.py").write_text(block_with("python", 'backend="allocation"'))
    Path("batch.sh").write_text(block_with("sh", "#SBATCH"))
    subprocess.run(["sbatch", "--output=output", "batch.sh"], check=True)
    wait_until(lambda: not system.queue(), 120)
    assert Path("output").read_text() == "4950\n"


def test_the_settings_for_dask_labextension_make_a_working_cluster(system):
    factory = yaml.safe_load(block_with("yaml", "labextension:"))["labextension"]["factory"]
    kind = pkgutil.resolve_name(f"{factory['module']}:{factory['class']}")
    cluster, _ = system.running(1, kind=kind, **factory["kwargs"])
    assert "h_rt=7200" in system.cell.describe(*cluster.workers)


@pytest.mark.parametrize("block", [it for it in blocks("yaml") if "drmaa:" in it.values[0]])
def test_configuration_examples_make_a_working_cluster(system, block):
    with dask.config.set(dask.config.merge({"drmaa": defaults.combine({})}, yaml.safe_load(block))):
        cluster, _ = system.running(1)
    assert "h_rt=36000" in system.cell.describe(*cluster.workers)


def side(diff, sign):
    """The text before, with "-", or after, with "+"."""
    return "".join(line[1:] or "\n" for line in diff.splitlines(True) if line[0] in f"{sign} \n")


@pytest.mark.on("slurm")
def test_the_switched_script_runs_and_both_files_ask_for_the_same(system):
    script, settings = (block.values[0] for block in blocks("diff"))
    assert system.driver(side(script, "+")).communicate(timeout=120) == ("6\n", "")
    requests = []
    for sign, kind in [("-", SLURMCluster), ("+", dask_drmaa.DRMAACluster)]:
        with dask.config.set(
            dask.config.merge(dask.config.config, yaml.safe_load(side(settings, sign)))
        ):
            text = system.cluster(kind).job_script()
        options = re.findall(r"--(?:cpus|mem|time|part|nice|nworkers|login)[^\s']*", text)
        requests.append(set(options))
    assert requests[0] == requests[1]
    assert len(requests[0]) == 8


def test_the_example_script_runs(system):
    Path("worker.sh").write_text(block_with("sh", "exec dask worker"))
    cluster, _ = system.running(1, script="worker.sh")
    assert cluster.observed == set(cluster.workers)
