"""What people see in notebooks and terminals."""

import itertools
import os
import pty
import re
import subprocess
import sys
import urllib.request

import dask
import ipywidgets
import nbclient
import nbformat
import pytest
from cells import wait_until
from helpers import ON_LOOPBACK, ROOT, job_processes
from IPython.utils.capture import capture_output

from dask_drmaa.control.history import JobRecord
from dask_drmaa.display.jobs import JobTable
from dask_drmaa.display.timeline import timeline
from dask_drmaa.state.jobs import JobArray, JobStatus

HOLD = {"jobSubmissionState": "drmaa_hold"}


def record(job_id, pool, *status, **more):
    return JobRecord(job_id, JobStatus(JobArray(pool=pool), *status, **more))


def descendants(widget):
    for child in getattr(widget, "children", ()):
        if child.layout.display != "none":
            yield child
            yield from descendants(child)


class View:
    """A cluster's widget as a user sees it: controls by their labels, and all its HTML."""

    def __init__(self, cluster):
        self._box = cluster._widget()

    def controls(self):
        return {
            it.description: it for it in descendants(self._box) if getattr(it, "description", "")
        }

    def __getitem__(self, label):
        return self.controls()[label]

    def __str__(self):
        return "".join(it.value for it in descendants(self._box) if isinstance(it, ipywidgets.HTML))

    def __contains__(self, text):
        return text in str(self)

    def boxes(self):
        return [self[label].value for label in ("Workers", "Minimum", "Maximum")]


@pytest.mark.on("gridengine", "gridengine+process")
def test_the_controls_show_the_real_settings_and_close_the_cluster(system):
    cluster = system.cluster(template=HOLD, cores=2, memory="3GiB", account="lab", walltime="2h")
    view = View(cluster)
    view["Adapt"].click()
    wait_until(lambda: "0 of 0 workers. Adapts from 0 to 10." in view)
    view["Workers"].value = "three"
    view["Scale"].click()
    assert "Workers must be a whole number" in view
    view["Workers"].value = "3"
    view["Scale"].click()
    wait_until(lambda: "(3 jobs)</td>" in view and ">held<" in view)
    assert "2 cores, 3 GiB, account lab, walltime 2:00:00" in view
    assert "workers=0, jobs: 3 queued, 0 running, 0 failed" in repr(cluster)
    assert (view.boxes(), "whole number" in view) == (["3", "0", "3"], False)
    view["Minimum"].value, view["Maximum"].value = "3", ""
    view["Adapt"].click()
    wait_until(lambda: "0 of 3 workers. Adapts from 3 up." in view)
    cluster.adapt(minimum=1, maximum=7)
    wait_until(lambda: view.boxes() == ["1", "1", "7"])

    cluster.add_pool("other").scale(2)
    wait_until(lambda: "Pool" in view.controls())
    view["Pool"].value = "other"
    assert view.boxes() == ["2", "0", "2"]
    view["Detach" if system.detached else "Close"].click()
    assert all(each.disabled for each in view.controls().values())
    assert ("Closing a handle ends no job" if system.detached else ">Closed<") in view
    assert repr(cluster).endswith("closed)")
    assert bool(system.queue()) == bool(system.detached)


@pytest.mark.on("slurm", "slurm+process")
def test_a_paused_pool_comes_first_with_its_whole_cause_until_it_is_resumed(system, tmp_path):
    check = f"test -e {tmp_path}/fixed"
    cluster = system.cluster(job_script_prologue=["seq 5 >&2", check], n_workers=1)
    view = View(cluster)
    wait_until(lambda: "Paused at" in view)
    places = [str(view).index(text) for text in ("Paused at", "Warning at", "Workers:")]
    assert places == sorted(places)
    pause = str(view)[: places[1]]
    assert re.search(rf"(?s){check}.*4\n *5\n.*then call scale\(\) or adapt\(\) again", pause)
    assert "Paused. 0 of 1 worker." in view

    (tmp_path / "fixed").touch()
    view["Scale"].click()
    wait_until(lambda: "Paused" not in view and "1 of 1 worker." in view)


@pytest.mark.on("slurm", "slurm+process")
def test_counts_are_true_beyond_the_jobs_that_are_remembered(system):
    cluster = system.cluster(template=HOLD)
    job_ids = cluster.start_workers(500)
    system.cell.cancel(job_ids[0].partition("_")[0])
    wait_until(lambda: "500 failed" in repr(cluster))
    cluster.scale(0)
    view = View(cluster)
    wait_until(lambda: "500 failed" in view and "500 killed from outside" in view)
    assert "Not listed: " in view


@pytest.mark.on("local")
def test_the_notebook_and_the_dashboard_show_the_same_and_escape_all_text(system):
    bad = "<script>x"
    options = {**ON_LOOPBACK, "http_prefix": "/proxy/"}
    cluster = system.cluster(name=bad, scheduler_options=options)
    cluster.add_pool("pool", job_extra_directives=f"-l {bad}")
    cluster.controller.events.warn(bad)
    wait_until(lambda: "Warning at" in cluster._repr_html_())
    address = f"http://127.0.0.1:{cluster.scheduler.http_server.port}/proxy/jobs"
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(address) as answer:
        page = answer.read().decode()
    assert all(cluster._view.sections()[name] in page for name in ("title", "warnings", "pools"))
    assert page.count("&lt;script&gt;x") == 3
    job = record('"><script>x', bad, host=bad, detail=bad)
    table, client = JobTable({"": job})._repr_html_(), system.client(cluster)._repr_html_()
    for text in (page, table, timeline([job], 1), client, str(View(cluster))):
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
    wait_until(lambda: "close_others" in second._repr_html_())
    assert re.match(r"The cluster 'same' in this process still has 1 job.*close_others", warning)
    assert system.client(second) is not old_client
    old_client.close()
    second.close_others()
    assert (first.status.name, second.status.name, system.queue()) == ("closed", "running", {})
    wait_until(lambda: "close_others" not in second._repr_html_())


@pytest.mark.on("local")
def test_a_second_cluster_names_a_first_that_adapts_and_has_no_job_yet(system, warned):
    system.cluster(name="first").adapt()
    system.cluster()
    assert warned("The cluster 'first' in this process is still open")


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
    notebook = nbformat.read(ROOT / "examples/arrays.ipynb", as_version=4)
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
