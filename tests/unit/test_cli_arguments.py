"""The dask-drmaa command, as far as it needs no batch system."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import run

import dask_drmaa
from dask_drmaa.backends import registry
from dask_drmaa.cli import group


def test_the_demo_falls_back_to_local_processes(monkeypatch, commands):
    monkeypatch.setenv("DRMAA_LIBRARY_PATH", "/none")
    for name in ("scontrol", "condor_q"):
        commands(name, "exit 1")
    done = run("demo")
    assert (done.returncode, done.stderr) == (0, "")
    assert re.search(r"(?s)\ANo batch[^\n]*doctor[^\n]*\nStarting.*local.*1,270,607", done.stdout)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give either a number of workers"),
        (["2", "--maximum=3"], "give either"),
        (["docter"], "not a number of workers, demo or doctor"),
        (["2", "--core", "4"], "Did you mean '--cores'"),
        (["2", "--partition", "short"], "use --queue"),
        (["doctor", "--mail-user=me"], "use --job-extra-directives=--mail-user=VALUE"),
        (["2", "--memory", "8"], '"8GiB"'),
        (["--queue=a", "doctor"], "put doctor before the options"),
        (["2", "--worker-extra-args", "--nthreads=2"], "--worker-extra-args=--nthreads=2"),
        (["2", "--idle-timeout=5m"], "goes with --minimum"),
        (["2", "--backend", "local", "--port", "99999"], "port 99999 is not available"),
        (["2", "--env", "A"], "NAME=VALUE"),
        (["--maximum", "many", "--backend", "local"], "maximum='many'"),
        (["2", "--backend", "local", "--port", "http"], "give a number"),
        (["demo", "--backend", "local", "--timeout", "soon"], "timeout='soon'"),
    ],
)
def test_a_mistake_gives_one_line(arguments, message):
    done = run(*arguments)
    assert done.returncode in (1, 2)
    [line] = done.stderr.splitlines()
    assert message in line


def test_help_and_version():
    assert run("--version").stdout == f"dask-drmaa {dask_drmaa.__version__}\n"
    assert all(word in run("--help").stdout for word in ("doctor", "--walltime", "--no-tls"))


def test_the_help_lists_the_backends_of_the_registry(monkeypatch):
    monkeypatch.setattr(registry, "backend_names", lambda: ["slurm", "toy"])
    assert "auto, slurm or toy" in group.commands["demo"].make_context("demo", []).get_help()


@pytest.mark.parametrize("arguments", [["--help"], ["start", "--help"], ["list"], ["logs", "none"]])
def test_quick_commands_import_no_dask(arguments):
    program = (
        "import sys; from dask_drmaa.cli import main; main(); "
        "print({'dask', 'distributed', 'tornado'} & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True)
    assert done.stdout.splitlines()[-1] == b"set()"


def test_a_dask_that_lacks_a_member_gives_one_line():
    program = (
        "import sys, distributed; del distributed.Scheduler._reschedule; "
        "from dask_drmaa.cli import main; sys.exit(main(['1', '--backend=local']))"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    [line] = done.stderr.splitlines()
    assert done.returncode == 1
    assert re.match(r"dask-drmaa: .* lacks Scheduler._reschedule.*versions that work", line)


def keywords_of(*arguments):
    """Return what the default command is called with."""
    return group.commands["serve"].make_context("dask-drmaa", list(arguments)).params


def test_a_switch_sets_its_keyword_only_if_it_is_given():
    assert keywords_of("1") == {"workers": 1}
    switched = keywords_of("1", "--no-tls", "--login-shell")
    assert switched == {"workers": 1, "security": False, "login_shell": True}


def test_repeated_flags_collect():
    flags = ["--job-extra-directives=-V", "--job-extra-directives", "-l ssd=1", "--resources=GPU=1"]
    keywords = keywords_of("0", *flags)
    assert keywords.keys() == {"workers", "job_extra_directives", "resources"}
    assert keywords["workers"] == 0
    assert keywords["job_extra_directives"] == ["-V", "-l ssd=1"]
    assert keywords["resources"] == {"GPU": "1"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is not a"),
        ("[]", "is not a"),
        ('{"format": 1}', "is not a"),
        ('{"format": 2}', "newer"),
    ],
)
def test_another_file_is_refused(text, message):
    Path("other.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        dask_drmaa.connect("other.json")
