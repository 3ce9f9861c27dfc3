"""Keywords, worker arguments and the template come to one description of a job."""

import pytest

from dask_drmaa.config import options
from dask_drmaa.config.job import resolve

pytestmark = pytest.mark.core

B = ["--resources", "B=1"]


@pytest.mark.parametrize(
    ("keywords", "stored", "overrides", "threads", "resources"),
    [
        ({"worker_extra_args": "--resources A=2,B=1"}, [], {}, 4, {"A": 2, "B": 1}),
        ({"worker_extra_args": B}, ["--resources=C=3"], {}, 4, {"A": 1, "B": 1, "C": 3}),
        ({}, B, {"args": ["--resources C=3"]}, 4, {"A": 1, "B": 1, "C": 3}),
        ({}, B, {"resources": {"C": 3}}, 4, {"B": 1, "C": 3}),
        ({"worker_extra_args": "--nthreads=1"}, ["--nthreads", "2"], {}, 2, {"A": 1}),
        ({}, ["--nthreads=2"], {"args": "--nthreads 3"}, 3, {"A": 1}),
    ],
)
def test_threads_and_resources_are_the_same_wherever_they_are_given(
    keywords, stored, overrides, threads, resources
):
    _, job = options.parse({"cores": 4, "resources": {"A": 1}, **keywords})
    spec = resolve(job.changed(overrides), {"args": stored})
    assert (spec.threads, spec.resources, spec.worker_extra_args) == (threads, resources, ())


def test_a_users_program_may_have_flags_that_only_look_like_dasks():
    args = ("--resources", "list.txt", "--nthreads=many")
    assert (
        resolve(options.JobOptions(), {"remoteCommand": "x", "args": args}).worker_extra_args
        == args
    )
