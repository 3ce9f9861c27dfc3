"""Finding libdrmaa, and what happens when it does not load or cannot connect."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
from cells import wait_until
from helpers import keeper_of, keepers

from dask_drmaa import DRMAACluster, LibraryLoadError, UnreachableError

DEBIAN = "/usr/lib/gridengine-drmaa/lib/libdrmaa.so.1.0"


@pytest.fixture
def broken_library(tmp_path, monkeypatch):
    """As after an upgrade: a library that it was linked against is gone."""
    content = Path(DEBIAN).read_bytes().replace(b"libmunge.so.2\0", b"libslurm.so.1\0")
    (tmp_path / "libdrmaa.so").write_bytes(content)
    monkeypatch.setenv("DRMAA_LIBRARY_PATH", str(tmp_path / "libdrmaa.so"))


@pytest.mark.parametrize("place", ["DRMAA_LIBRARY_PATH", "LD_LIBRARY_PATH", "SGE_ROOT", "nowhere"])
def test_the_library_is_found_in_the_usual_places(system, tmp_path, monkeypatch, place):
    directory = system.cell.root / "lib/other" if place == "SGE_ROOT" else tmp_path / "lib"
    directory.mkdir()
    system.stack.callback(shutil.rmtree, directory)
    copy = shutil.copy(DEBIAN, directory / "libdrmaa.so")
    if place.endswith("PATH"):
        monkeypatch.setenv(place, str(copy if place.startswith("DRMAA") else directory))
    system.cluster(backend="auto")
    loaded = {region.path for region in keeper_of().memory_maps()}
    assert (DEBIAN if place == "nowhere" else str(copy)) in loaded


def test_will_not_load(system, broken_library):
    with pytest.raises(LibraryLoadError, match=r"libslurm\.so\.1: cannot open.*must be rebuilt"):
        DRMAACluster()


def test_cannot_reach(system, monkeypatch):
    monkeypatch.setenv("SGE_CELL", "other")
    with pytest.raises(
        UnreachableError, match=r"cannot reach the batch system.*other.*submit host"
    ):
        DRMAACluster()


@pytest.mark.on("slurm", "htcondor")
def test_a_library_that_no_longer_loads_gives_way_to_commands(
    system, broken_library, warned, commands
):
    if system.name == "htcondor":
        commands("scontrol", "exit 1")
    _, client = system.running(1, backend="auto")
    assert client.submit(abs, -1).result() == 1
    assert len(warned()) == len(warned("Using the commands of")) == 1


@pytest.fixture
def crashing_library(tmp_path, monkeypatch):
    """Each of its functions crashes."""
    names = set(re.findall(rb"\bdrmaa_\w+", Path(DEBIAN).read_bytes()))
    source = "".join(f"int {name.decode()}() {{ __builtin_trap(); }}\n" for name in names)
    library = tmp_path / "libdrmaa.so"
    subprocess.run(
        ["cc", "-shared", "-xc", "-", "-o", library], input=source, text=True, check=True
    )
    monkeypatch.setenv("DRMAA_LIBRARY_PATH", str(library))
    return library


@pytest.mark.on("slurm")
def test_a_library_that_crashes_is_named_even_if_the_commands_serve(
    system, crashing_library, warned
):
    words = f"{crashing_library} crashed .* Rebuild it"
    with pytest.raises(LibraryLoadError, match=words):
        DRMAACluster(backend="drmaa")
    system.cluster(backend="AUTO")
    [warning] = warned()
    assert re.match(f"Using the commands of Slurm .*{words}", warning)


@pytest.mark.on("slurm")
def test_a_library_or_dialect_that_was_asked_for_in_vain_is_named(system, monkeypatch, warned):
    system.cluster(backend="SLURM", dialect="LSF").close()
    monkeypatch.setenv("DRMAA_LIBRARY_PATH", "/no/libdrmaa.so")
    system.cluster(backend="auto")
    assert [len(warned(it)) for it in ("", "dialect='lsf' has no", "/no/libdrmaa.so")] == [2, 1, 1]


@pytest.mark.on("gridengine", "slurm-drmaa")
def test_a_new_session_recovers_if_a_command_fails_as_it_opens(system, commands, tmp_path):
    for name, fault in {"qconf": "sleep 100", "scontrol": "exit 1"}.items():
        commands(name, f'if rm {tmp_path}/fault 2>/dev/null; then {fault}; fi; exec $real "$@"')
    cluster = system.cluster(batch_timeout=3, template={"jobSubmissionState": "drmaa_hold"})
    (tmp_path / "fault").touch()
    keeper_of().kill()
    wait_until(lambda: not keepers())
    cluster.scale(1)
    [job_id] = wait_until(lambda: cluster.workers)
    assert not (tmp_path / "fault").exists()
    # Only the commands can tag a job, so that it is found even if its id is lost.
    assert cluster.controller.tag.prefix in system.cell.describe(job_id)
