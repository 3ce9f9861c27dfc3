"""Nothing that is owed fails or is dropped unseen."""

import importlib
import json
import os
import re
import time
from pathlib import Path

import dask
import pytest
from cells import wait_until
from distributed import fire_and_forget, wait
from helpers import counted, gated, kill_scheduler, output, run, status_of, wait_for_tasks

from dask_drmaa import BatchSystemError, DRMAACluster
from dask_drmaa.detached import records, saved

pytestmark = [pytest.mark.on("local"), pytest.mark.usefixtures("strict_schedulers")]


def picky(directory):
    """A task that fails for the input 2, until ``directory`` has a file named ``fixed``."""
    fixed = Path(directory, "fixed").absolute()

    def simulate(n, scale=1):
        if n == 2 and not fixed.exists():
            raise ValueError("no \x1b[31mluck")
        return n * scale

    return simulate


@pytest.mark.core
@pytest.mark.on("gridengine")
def test_failures_of_owed_tasks_are_listed_with_their_causes(system, warned):
    cluster, client = system.running(1)
    simulate = picky(".")
    held = client.submit(simulate, 2, scale="held")
    fire_and_forget(held)
    fire_and_forget(client.submit(abs, client.submit(simulate, 2, scale=["upstream"])))
    wait(late := client.submit(simulate, 2, scale={"a": "late"}))
    client.publish_dataset(late=late)
    with pytest.raises(ValueError, match="luck"):
        client.submit(simulate, 2, scale="collected").result()
    fire_and_forget(client.submit(os._exit, 3))
    wait_until(lambda: len(cluster.failures()) == 4)

    *raised, crashed = cluster.failures()
    assert {it["arguments"] for it in raised} == {
        "2, scale='held'",
        "2, scale=['upstream']",
        "2, scale={'a': 'late'}",
    }
    for failure in raised:
        assert (failure["function"], failure["cause"][:11]) == ("simulate", "ValueError(")
        assert "in simulate" in failure["traceback"]
    assert (crashed["function"], crashed["arguments"]) == ("_exit", "3")
    assert "workers died while running" in crashed["cause"]
    assert all(Path(failure["log"]).is_file() for failure in cluster.failures())
    assert len(warned("The task simulate(2, scale=")) == 1
    assert "Tasks: 0 done, 6 failed, 0 running, 0 pending." in cluster._repr_html_()


def test_a_failed_task_of_fire_and_forget_can_be_submitted_again(system):
    cluster, client = system.running(1)
    fire_and_forget(client.submit(os.rmdir, "directory"))
    wait_until(cluster.failures)
    wait_until(lambda: not client.futures)
    os.mkdir("directory")
    assert client.submit(os.rmdir, "directory").result() is None
    assert not cluster.failures()


def test_closing_says_what_it_drops(system, warned):
    task, starts, _ = gated("gate")
    cluster, client = system.running(1)
    client.publish_dataset(done=client.scatter([1, 2]))
    fire_and_forget(client.map(task, range(3)))
    wait_until(starts)
    wait_for_tasks(cluster, running=1, pending=2)
    fire_and_forget(client.submit(task, 3))
    cluster.close()
    assert warned("drops 2 published results and 4 unfinished tasks")


@pytest.mark.core
@pytest.mark.on("gridengine+process")
def test_the_morning_report_with_and_without_a_scheduler(system):
    run_counted, runs = counted(".")
    simulate = picky(".")
    with system.unopened(name="night", n_workers=1) as cluster, cluster.get_client() as client:
        inputs = [client.submit(run_counted, n, lambda n=n: n) for n in range(4)]
        client.publish_dataset(results=client.map(simulate, inputs))
        fire_and_forget(client.submit(simulate, 2, scale="fired"))
        wait_for_tasks(cluster, done=7, failed=2)
        failures = cluster.failures()
    assert output("status", "night").startswith("Tasks: 7 done, 2 failed, 0 running, 0 pending.\n")
    assert json.loads(output("failures", "night", "--json")) == failures
    wait_until(lambda: len(saved.read(records.read("night")).tables["results"]) >= 3)
    kill_scheduler("night")
    wait_until(lambda: not system.cell.queue())

    assert status_of("night")["tasks"] == {"done": 7, "failed": 2, "running": 0, "pending": 0}
    text = output("failures", "night")
    assert re.search(r"(?s)simulate\(2, scale='fired'\) failed at .*in simulate.*Log: /", text)
    assert "\x1b" not in text
    with DRMAACluster.from_name("night") as cluster, cluster.get_client() as client:
        assert cluster.failures() == failures
        with pytest.raises(ValueError, match="luck"):
            client.get_dataset("results")[2].result()
        assert output("retry", "night") == "2 failed tasks will run again.\n"
        wait_until(lambda: len(cluster.failures()) == 2 and cluster.failures() != failures)
    kill_scheduler("night")

    Path("fixed").touch()
    assert "after: dask-drmaa resume night" in output("retry", "night")
    assert status_of("night")["tasks"]["failed"] == 0
    assert not system.cell.queue()
    with DRMAACluster.from_name("night") as cluster, cluster.get_client() as client:
        assert client.gather(client.get_dataset("results")) == [0, 1, 2, 3]
        wait_for_tasks(cluster, done=9, failed=0, running=0, pending=0)
    assert [runs()[n] for n in "013"] == [1, 1, 1]

    assert "dropped 4 published results and 0 unfinished tasks" in output("stop", "night")
    last = status_of("night")
    assert (last["state"], last["tasks"]["done"], last["usage"]["jobs"]) == ("stopped", 9, 3)
    assert "runs in process" in output("logs", "night")
    assert list(Path().glob("dask-logs/night-*/report.json"))


@pytest.mark.on("local+process")
def test_a_retry_keeps_the_other_inputs_of_a_failed_task(system):
    run_counted, runs = counted(".")
    cluster, client = system.running(1, name="night")
    slow = dask.delayed(run_counted)("slow", lambda: time.sleep(1.2) or 5)
    bad = dask.delayed(picky("."))(dask.delayed(lambda _: 2)(slow))
    client.publish_dataset(total=client.compute(dask.delayed(sum)([slow, bad])))
    wait_until(cluster.failures)
    wait_until(lambda: cluster.usage().stored_results)
    Path("fixed").touch()
    output("retry", "night")
    wait_for_tasks(cluster, failed=0, pending=0, running=0)
    assert client.get_dataset("total").result() == 7
    assert runs() == {"slow": 1}


@pytest.mark.on("local+process")
def test_a_script_that_ends_normally_has_put_its_work_on_disk(system):
    driver = system.driver(
        """
        import os, distributed
        client = DRMAACluster.detached("night").get_client()
        for _ in range(2):
            distributed.fire_and_forget(client.submit(len, os.urandom(25_000_000)))
        """
    )
    driver.communicate(timeout=90)
    assert driver.returncode == 0
    kill_scheduler("night")
    assert status_of("night")["tasks"]["pending"] == 2


@pytest.mark.on("local+process")
@pytest.mark.parametrize("ending", ["", "client.close()"])
def test_a_script_whose_work_is_refused_fails(system, ending):
    Path("elsewhere").mkdir()
    Path("elsewhere/unknown.py").write_text("def task(): pass")
    driver = system.driver(
        f"""
        import distributed
        client = DRMAACluster.detached("night").get_client()
        sys.path.append("elsewhere")
        import unknown
        distributed.fire_and_forget(client.submit(unknown.task))
        {ending}
        """
    )
    _, errors = driver.communicate(timeout=90)
    assert driver.returncode == 1
    assert re.search("may never run.*No module named 'unknown'", errors)


@pytest.mark.core
@pytest.mark.on("local+process")
def test_new_code_runs_or_raises_on_a_scheduler_that_has_the_old(system, own_module, warned):
    module = own_module("def old(): return 1")
    _, client = system.running(1, name="night")
    client.publish_dataset(result=client.submit(module.old))
    assert client.get_dataset("result").result() == 1
    Path(module.__file__).write_text("def old(): return 1\ndef new(): return 2")
    importlib.reload(module)
    with pytest.raises(BatchSystemError, match=r"could not be read.*'new'.*edited"):
        client.publish_dataset(result=client.submit(module.new), override=True)
    assert client.get_dataset("result").result() == 1

    client.restart()
    assert not client.list_datasets()
    wait_until(lambda: warned("Restarting the cluster drops 1 published result and 0"))
    client.publish_dataset(result=client.submit(module.new))
    assert client.get_dataset("result").result() == 2


@pytest.mark.on("local+process")
@pytest.mark.parametrize("scheduler", ["up", "down"])
def test_a_retry_runs_the_old_code_with_a_warning_or_the_new_on_request(
    system, own_module, scheduler
):
    module = own_module("def invert(n): return 1 / n")
    with system.unopened(name="night", n_workers=1) as cluster, cluster.get_client() as client:
        client.publish_dataset(results=client.map(module.invert, [0, 1]))
        wait_for_tasks(cluster, done=1, failed=1)
        Path(module.__file__).write_text("def invert(n): return 'edited'")
        assert re.search(
            "still run its old code.*retry night --new-code", run("retry", "night").stderr
        )
        wait_for_tasks(cluster, done=1, failed=1)
    wait_until(lambda: saved.read(records.read("night")).tables["results"])
    if scheduler == "down":
        kill_scheduler("night")
    assert run("retry", "night", "--new-code").stdout.startswith("1 failed task will run again")
    with DRMAACluster.from_name("night") as cluster, cluster.get_client() as client:
        assert client.gather(client.get_dataset("results")) == ["edited", 1]
