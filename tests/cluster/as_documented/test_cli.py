"""The dask-drmaa command, run as people run it."""

import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from distributed import Client
from helpers import COMMAND, run

import dask_drmaa


def read_until(process, pattern):
    """Read a process's output up to a line that matches, and return the match."""
    for line in process.stdout:
        if match := re.search(pattern, line):
            return match
    raise AssertionError(f"{pattern} never came: {process.stderr.read()}")


@pytest.mark.core
@pytest.mark.on("all")
def test_the_demo_computes_and_says_where(system):
    done = run("demo")
    assert (done.returncode, done.stderr) == (0, "")
    assert "1,270,607 primes" in done.stdout
    where = "sge" if system.name == "gridengine" else system.name.partition("-")[0]
    assert f"two workers on {where}" in done.stdout.lower()
    assert len(re.findall(r"default +running", done.stdout)) == 2
    assert not system.queue()


@pytest.mark.parametrize(
    ("size", "number"), [(["2"], signal.SIGINT), (["--minimum=2", "--maximum=3"], signal.SIGTERM)]
)
def test_a_cluster_runs_until_it_is_interrupted(system, size, number):
    server = system.spawn(COMMAND, *size, "--cores", "2", "--env", "A=b=c")
    line = read_until(server, r"import dask_drmaa;.*")[0]
    read_until(server, r"\d\.\d.* running on ")
    program = f"{line}; client.wait_for_workers(2); print(*client.nthreads().values(), end=' ')"
    program += "; import os; print(client.submit(os.getenv, 'A').result())"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "2 2 b=c\n"
    assert Path("dask-drmaa.json").stat().st_mode & 0o777 == 0o600

    lost = min(system.queue())
    system.cell.cancel(lost)
    read_until(server, f"{lost}  ended.*killed from outside")
    server.send_signal(number)
    assert server.wait(60) == 0
    assert "Traceback" not in server.stderr.read()
    assert not system.queue()
    assert not Path("dask-drmaa.json").exists()


def test_without_tls_an_address_is_enough(system):
    server = system.spawn(COMMAND, "1", "--no-tls")
    read_until(server, "Scheduler at tcp://127.0.0.1:8786")
    with Client("127.0.0.1:8786") as client:
        assert client.submit(abs, -1).result(90) == 1
    server.terminate()
    assert server.wait(60) == 0


def test_a_cluster_whose_jobs_are_refused_exits_with_the_reason(system):
    done = run("2", "--queue", "nowhere")
    assert done.returncode == 1
    assert done.stderr.count('unknown queue "nowhere"') == 1
    assert "scale()" not in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.on("all")
def test_the_doctor_passes_a_healthy_site(system, monkeypatch):
    monkeypatch.setenv("DASK_DRMAA__CONNECTION_FILE", __file__)  # as if a cluster were running
    done = run("doctor")
    assert (done.returncode, done.stderr) == (0, "")
    assert len(re.findall(r"(?m)^ok ", done.stdout)) == 8
    assert len(list(Path().glob("dask-logs/*/*.err"))) == 1
    assert not system.queue()


@pytest.mark.parametrize(
    ("arguments", "env", "step", "fix"),
    [
        ([], {"DRMAA_LIBRARY_PATH": "/none"}, "library", "Correct the path"),
        ([], {"SGE_CELL": "other"}, "session", "submit host"),
        (["--queue=nowhere"], {}, "submission", "unknown queue"),
        (["--job-extra-directives=-h", "--timeout=2s"], {}, "job start", "still held"),
        (["--job-extra-directives=-e /dev/null"], {}, "shared directory", "--log-directory"),
        (["--python=/no/python"], {}, "connection back", "/no/python: No such file"),
        (["--interface=ib9"], {}, "connection back", "'ib9' is not a valid network interface"),
        (["--contact-address=127.0.0.1:1", "--death-timeout=1"], {}, "connection back", "firewall"),
        (["--env=PYTHONPATH=old"], {}, "matching versions", "toolz: .* here, 0.1 on the node"),
    ],
)
def test_the_doctor_stops_at_the_first_fault(system, monkeypatch, arguments, env, step, fix):
    Path("old/toolz-0.1.dist-info").mkdir(parents=True)
    Path("old/toolz-0.1.dist-info/METADATA").write_text("Name: toolz\nVersion: 0.1\n")
    with monkeypatch.context() as patch:
        for name, value in env.items():
            patch.setenv(name, value)
        done = run("doctor", *arguments)
    assert (done.returncode, done.stderr) == (1, "")
    assert re.search(fix, done.stdout.partition(f"FAILED  {step}\n")[2])


@pytest.mark.on("gridengine", "pbs")
def test_the_doctor_does_not_blame_the_directory_for_a_job_that_can_never_run(system):
    done = run("doctor", "--memory=9TB")
    assert re.search(r"(?s)FAILED  job start.*Ask for less", done.stdout)
    assert "--log-directory" not in done.stdout


@pytest.mark.on("local")
def test_the_doctor_reports_a_fault_once_however_late_it_closes(system):
    driver = system.driver(
        """
        import asyncio
        from dask_drmaa.cli import main
        from dask_drmaa.control import failures
        close = DRMAACluster.close
        DRMAACluster.close = lambda cluster: time.sleep(3) or close(cluster)
        failures.log_of = lambda job: asyncio.sleep(1, "late")  # delays the cluster's own warning
        main(["doctor", "--interface=ib9"])
        """
    )
    output, errors = driver.communicate(timeout=60)
    assert "FAILED  connection back" in output
    assert not errors


def test_a_demo_that_times_out_shows_why(system):
    done = run("demo", "--job-extra-directives=-h", "--timeout=4s")
    assert done.returncode == 1
    assert "held" in done.stdout
    assert done.stderr == "dask-drmaa: The workers did not come in 4s. See --timeout.\n"


def test_a_connection_file_of_format_1_opens(system):
    cluster, _ = system.running(1)
    keys = {"ca_file": "tls_ca_file", "cert": "tls_client_cert", "key": "tls_client_key"}
    tls = {name: getattr(cluster.security, field) for name, field in keys.items()}
    saved = {"format": 1, "address": cluster.scheduler_address, "tls": tls}
    Path("saved.json").write_text(json.dumps(saved))
    with dask_drmaa.connect("saved.json") as client:
        assert client.submit(abs, -1).result() == 1
