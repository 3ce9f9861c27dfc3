"""A cause that a job script writes to its log comes back as the same value."""

import subprocess

from dask_drmaa.causes import Cause, Kind
from dask_drmaa.jobscript import logs


def test_only_variables_expand_in_a_cause_and_a_long_traceback_does_not_hide_it():
    text = 'Pass env={"A": "b\\c"}, and run `touch one` or $(touch two) on'
    echo = logs.echo_cause(Cause(Kind.START_FAILED, f"{text} $host."))
    subprocess.run(["bash", "-c", f"exec 2>log; host=n1; {echo}; seq 200 >&2"], check=True)
    assert logs.cause("log", login_shell=False) == Cause(Kind.START_FAILED, f"{text} n1.")
