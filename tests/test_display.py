"""What people see in notebooks and terminals."""

import os
import pty
import subprocess
import sys
from pathlib import Path

import dask
import nbclient
import nbformat
import pytest
from cells import wait_until
from helpers import bare_job_set, no_load
from IPython.utils.capture import capture_output

from dask_drmaa.batch.jobs import Reason, Report, State
from dask_drmaa.control.history import JobRecord
from dask_drmaa.display.table import JobTable
from dask_drmaa.state.evidence import weigh
from dask_drmaa.state.jobs import Departure, JobArray, JobStatus

HOLD = {"jobSubmissionState": "drmaa_hold"}


def record(job_id, pool, *status, **more):
    return JobRecord(job_id, JobStatus(JobArray(pool=pool), *status, **more))


def test_a_thousand_jobs_take_few_rows_and_failures_stay_in_view():
    jobs = [record(f"7.{n}", "cpu", State.RUNNING, started_at=1) for n in range(1, 501)]
    jobs += [record(f"7.{n}", "cpu", detail="Priority") for n in range(501, 1001)]
    jobs += [record("5.1", "gpu", State.ENDED, "node3", 127, Departure(Reason.NEVER_CONNECTED))]
    jobs += [
        record(f"6.{n}", "cpu", State.ENDED, departure=Departure(Reason.STOPPED), started_at=1)
        for n in range(99)
    ]
    rows = [
        " ".join(row.split()) for row in repr(JobTable({j.job_id: j for j in jobs})).splitlines()
    ]
    assert len(rows) == 21
    assert rows[1].startswith("7.501 to 7.1000 (500) cpu queued")
    assert rows[1].endswith("Priority")
    assert rows[10] == "492 more running"
    assert rows[11].endswith("never connected; exit status 127")


def test_history_is_bounded_and_keeps_failures():
    job_set, history = bare_job_set()
    job_set.submitted(list(map(str, range(1000))), JobArray())
    weigh(job_set, [("0", Report(State.ENDED, exit_status=1))], 1)
    job_set.review(2, no_load)
    weigh(job_set, [(job_id, Report(State.ENDED)) for job_id in job_set.jobs], 3)
    assert len(history.jobs()) == 201
    assert history.jobs()["0"].exit_status == 1


def test_the_widget_scales_and_follows_the_jobs_and_escapes_text(system):
    cluster = system.cluster(name="<script>x", template=HOLD)
    status, scaling = cluster._widget().children
    field, button = scaling.children[1].children[0].children
    field.value = 3
    button.click()
    wait_until(lambda: "(3)</td>" in status.value and ">held<" in status.value)
    assert "workers=0, jobs: 3 queued, 0 running, 0 failed" in repr(cluster)

    job = next(iter(cluster.workers.values()))
    html = JobTable({"": record(job.job_id, "", host="<script>", detail="<script>")})._repr_html_()
    for page in (html, status.value, system.client(cluster)._repr_html_()):
        assert "<script>" not in page
        assert "&lt;script&gt;" in page


def test_without_ipywidgets_the_display_is_static(system, monkeypatch):
    from IPython.core.interactiveshell import InteractiveShell

    monkeypatch.setitem(sys.modules, "ipywidgets", None)
    cluster = system.cluster(template=HOLD)
    [job_id] = cluster.start_workers()
    InteractiveShell.instance()
    system.stack.callback(InteractiveShell.clear_instance)
    with capture_output() as shown:
        cluster._ipython_display_()
    assert f">{job_id}</td>" in shown.outputs[0].data["text/html"]


def test_the_dashboard_link_follows_dasks_template(system, monkeypatch):
    monkeypatch.setenv("JUPYTERHUB_USER", "ada")
    cluster = system.cluster()
    with dask.config.set({"distributed.dashboard.link": "/user/{JUPYTERHUB_USER}/proxy/{port}/"}):
        assert cluster.dashboard_link == f"/user/ada/proxy/{cluster.scheduler.http_server.port}/"
        monkeypatch.delenv("JUPYTERHUB_USER")
        assert cluster.dashboard_link.startswith("http://127.0.0.1:")


@pytest.mark.parametrize("terminal", [True, False])
def test_a_long_wait_shows_progress_except_in_a_pipe(system, terminal):
    program = f"""if True:
        import contextlib, dask_drmaa
        cluster = dask_drmaa.DRMAACluster({HOLD}, n_workers=2)
        with cluster, contextlib.suppress(TimeoutError):
            cluster.wait_for_workers(2, timeout=6)
    """
    reader, writer = pty.openpty() if terminal else os.pipe()
    subprocess.run([sys.executable, "-c", program], stdout=writer, stderr=writer, check=True)
    os.write(writer, b".")
    shown = os.read(reader, 10_000).decode()
    os.close(reader)
    os.close(writer)
    assert (
        "Waiting for workers: 0 of 2 after" in shown and "2 held" in shown
        if terminal
        else shown == "."
    )


def test_the_example_notebook_runs_without_noise(system):
    notebook = nbformat.read(Path(__file__).parents[1] / "examples/arrays.ipynb", as_version=4)
    nbclient.NotebookClient(notebook, timeout=120).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    streams = {
        name: "".join(o.text for o in outputs if o.get("name") == name)
        for name in ("stdout", "stderr")
    }
    assert "3 strong components" in streams["stdout"]
    assert not [
        line for line in streams["stderr"].split("\r") if line.strip()[:7] not in ("", "Waiting")
    ]
