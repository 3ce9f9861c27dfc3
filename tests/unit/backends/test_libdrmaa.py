"""A missing libdrmaa, and errors of one that works alone, which CI's systems do not give."""

import os
from types import SimpleNamespace
from unittest.mock import Mock

import psutil
import pytest
from helpers import is_alive

from dask_drmaa import DRMAACluster, LibraryNotFoundError, UnreachableError
from dask_drmaa.backends import libdrmaa
from dask_drmaa.backends.requests import ClusterTag


class LibraryError(Exception):
    pass


@pytest.fixture
def library(monkeypatch):
    """It lists every job as held, as slurm-drmaa does while the rest of an array is."""
    kinds = {"InvalidJobException": KeyError, "ExitTimeoutException": TimeoutError}
    errors = SimpleNamespace(DrmaaException=LibraryError, **kinds)
    drmaa = SimpleNamespace(errors=errors, wrappers=SimpleNamespace(libpath="libdrmaa.so"))
    library = Mock(drmsInfo="SLURM 24.11.5")
    library.wait.side_effect = TimeoutError
    library.jobStatus.return_value = "user_on_hold"
    monkeypatch.setattr(libdrmaa, "connect", lambda: (drmaa, library, library.drmsInfo))
    monkeypatch.setenv("PATH", "")
    return library


@pytest.mark.parametrize("backend", ["drmaa", "auto"])
def test_not_found(monkeypatch, tmp_path, backend):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("DRMAA_LIBRARY_PATH", "/no/libdrmaa.so")
    before = set(psutil.Process().children())
    with pytest.raises(
        LibraryNotFoundError, match=r"/no/libdrmaa\.so\. Correct the path"
    ) as raised:
        DRMAACluster(backend=backend)
    if backend == "auto":
        expected = "scontrol", "condor_q", 'pass backend="local"'
        assert all(words in str(raised.value) for words in expected)
    assert not any(map(is_alive, set(psutil.Process().children()) - before))
    assert not os.listdir()


def test_a_job_that_cannot_be_terminated_holds_up_no_other(library):
    library.control.side_effect = [LibraryError("Access denied"), None]
    with pytest.raises(UnreachableError, match="Access denied"):
        libdrmaa.DrmaaSession(None).terminate(["1_1", "1_2"], ())
    library.control.assert_called_with("1_2", "terminate")


def test_a_refusal_without_words_ends_a_job_only_if_the_controller_answers(library, tmp_path):
    session = libdrmaa.DrmaaSession(None)
    library.control.side_effect = library.jobStatus.side_effect = LibraryError("Unspecified error")
    with pytest.raises(UnreachableError):
        session.terminate(["1_1"], ())
    library.jobStatus.side_effect = None
    session.terminate(["1_1"], ())
    reports, _ = session.poll(["1_1", "1_2"], ClusterTag("tag", tmp_path))
    assert [report.state for report in reports.values()] == ["ended", "held"]
