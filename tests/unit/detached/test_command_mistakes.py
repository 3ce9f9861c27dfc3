"""Mistakes in the commands for detached clusters."""

import sys

import pytest

from dask_drmaa.cli import main
from dask_drmaa.detached import records


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("start", 2, "Missing argument 'NAME'"),
        ("start night 2 --maximum 3", 2, "either a number of workers, or"),
        ("start night --scheduler-job 2d", 2, "write NAME=VALUE"),
        ("start night --no-tls", 1, "only over TLS"),
        ("start night --minimum 5 --maximum 2", 1, "above the maximum"),
        ("start night 100000", 1, "max_jobs"),
        ("scale night", 2, "either a number of workers, or"),
        ("scale night many", 2, "'many' is not a number of workers"),
        ("stop night --cores 2", 2, "No such option"),
        ("--cores 2 list", 2, "put list before the options"),
        ("status night", 1, "no detached cluster named 'night'"),
        ("logs ../night", 1, "Bad name"),
    ],
)
def test_a_mistake_gets_one_line(line, status, message, capsys, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert main(line.split()) == status
    [error] = capsys.readouterr().err.splitlines()
    assert message in error
    assert records.names() == []
