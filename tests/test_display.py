"""What people see in notebooks and terminals."""

import itertools
import os
import pty
import re
import subprocess
import sys
import urllib.request
from pathlib import Path

import dask
import nbclient
import nbformat
import pytest
from cells import wait_until
from helpers import ON_LOOPBACK, bare_job_set, job_processes, no_load
from IPython.utils.capture import capture_output

from dask_drmaa.batch.jobs import Reason, Report, State
from dask_drmaa.control.history import JobRecord
from dask_drmaa.display.table import JobTable
from dask_drmaa.display.timeline import timeline
from dask_drmaa.display.waiting import Wait
from dask_drmaa.state import workers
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


def test_the_timeline_of_a_thousand_jobs_is_short_and_shows_how_each_went():
    jobs = [record(f"7.{n}", "", State.RUNNING, started_at=1, connected_at=2) for n in range(500)]
    jobs += [record(f"8.{n}", "") for n in range(499)]
    times = {"started_at": 1, "connected_at": 2, "draining_at": 3, "ended_at": 4}
    jobs += [record("5.1", "", State.ENDED, departure=Departure(Reason.KILLED), **times)]
    bars = timeline(jobs).split("<div title=")[1:]
    [failed] = [bar.partition("</div></div></div>")[0] for bar in bars if bar.startswith('"5.1')]
    assert (len(bars), len(set(re.findall(r"background: (#\w+)", failed)))) == (60, 5)
    assert "8.0 +498" in timeline(jobs[499:])


def widget_of(cluster):
    """Its controls by their labels, its line for errors, and its overview."""
    row, error, overview = cluster._widget().children
    return {each.description: each for each in row.children}, error, overview


@pytest.mark.on("gridengine", "gridengine+process")
def test_the_controls_show_the_real_settings_and_close_the_cluster(system):
    cluster = system.cluster(template=HOLD, cores=2, memory="3GiB", account="lab", walltime="2h")
    controls, error, overview = widget_of(cluster)

    def boxes():
        return [controls[name].value for name in ("Workers", "Minimum", "Maximum")]

    controls["Adapt"].click()
    assert "maximum of 0" in error.value
    controls["Workers"].value = 3
    controls["Scale"].click()
    wait_until(lambda: "(3)</td>" in overview.value and ">held<" in overview.value)
    assert "2 core(s), 3 GiB, account lab, walltime 2:00:00" in overview.value
    assert "workers=0, jobs: 3 queued, 0 running, 0 failed" in repr(cluster)
    assert (boxes(), error.value) == ([3, 3, 3], "")
    controls["Adapt"].click()
    wait_until(lambda: "wants 3 worker(s), and adapts from 3 to 3" in overview.value)
    cluster.adapt(minimum=1, maximum=7)
    wait_until(lambda: boxes() == [1, 1, 7])

    cluster.add_pool("other").scale(2)
    wait_until(lambda: "other" in controls["Pool"].options)
    controls["Pool"].value = "other"
    assert boxes() == [2, 2, 2]
    controls["Close"].click()
    assert all(each.disabled for each in controls.values())
    assert (">Closed<" in overview.value, repr(cluster)[-7:]) == (True, "closed)")
    assert bool(system.queue()) == bool(system.detached)


@pytest.mark.on("local")
def test_the_notebook_and_the_dashboard_show_the_same_and_escape_all_text(system):
    bad = "<script>x"
    options = {**ON_LOOPBACK, "http_prefix": "/proxy/"}
    cluster = system.cluster(name=bad, scheduler_options=options)
    cluster.add_pool("pool", job_extra_directives=f"-l {bad}")
    cluster.controller.events.warn(bad)
    address = f"http://127.0.0.1:{cluster.scheduler.http_server.port}/proxy/jobs"
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(address) as answer:
        page = answer.read().decode()
    assert cluster._repr_html_() in page
    assert page.count("&lt;script&gt;x") == 3
    job = record('"><script>x', bad, host=bad, detail=bad)
    table, client = JobTable({"": job})._repr_html_(), system.client(cluster)._repr_html_()
    for text in (page, table, timeline([job]), client, widget_of(cluster)[2].value):
        assert (bad in text, "&lt;script&gt;x" in text) == (False, True)


@pytest.mark.on("gridengine", "slurm")
def test_a_killed_job_never_looks_as_if_it_were_starting_or_had_moved(system):
    cluster, seen = system.cluster(), []
    cluster.controller.subscribe(
        lambda _: seen.extend((job.state, job.host) for job in list(cluster.jobs.values())[:1])
    )
    cluster.scale(1)
    cluster.wait_for_workers(1, timeout=90)
    [job], client = cluster.workers.values(), system.client(cluster)
    for each in reversed(job_processes(client, *job.status.addresses)):
        each.kill()
    wait_until(lambda: job.state == "ended")
    states = [state for state, _ in itertools.groupby(state for state, _ in seen)]
    assert states[states.index("running") :] == ["running", "ended"]
    assert len({host for _, host in seen} - {None}) == 1


def test_a_second_cluster_names_the_first_and_can_close_it(system, warned):
    system.cluster(name="without-jobs")
    first, old_client = system.running(1, name="same")
    second = system.cluster(name="same")
    [warning] = warned()
    assert re.match(r"The cluster 'same' in this process still has 1 job.*close_others", warning)
    assert system.client(second) is not old_client
    old_client.close()
    second.close_others()
    assert (first.status.name, second.status.name, system.queue()) == ("closed", "running", {})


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


def test_the_progress_line_does_not_call_a_killed_job_starting():
    job_set, history = bare_job_set()
    job_set.submitted(["1", "2"], JobArray())
    workers.connected(job_set, job_set.jobs["1"], "address", "node", 0, 1)
    workers.disconnected(job_set, job_set.jobs["1"], "address", 2)
    assert Wait(2, None, None, history).describe().split(", ")[1:] == ["1 queued"]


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
