"""Errors of a library that works alone, which the batch systems in CI do not give."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from dask_drmaa import UnreachableError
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
    monkeypatch.setattr(libdrmaa, "connect", lambda: (drmaa, library))
    monkeypatch.setenv("PATH", "")
    return library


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
