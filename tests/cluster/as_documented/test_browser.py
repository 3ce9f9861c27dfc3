"""The live views, in a real JupyterLab and a real browser that is 760 px wide."""

import psutil
import pytest
from browser import chromium, command, jupyter_lab, open_notebook
from cells import wait_until

pytestmark = [pytest.mark.browser, pytest.mark.on("slurm")]

START = """
import os, pathlib, time
from dask_drmaa import DRMAACluster
pathlib.Path("pid").write_text(str(os.getpid()))
cluster = DRMAACluster(cores=2, memory="2GiB", walltime="2h", account="physics", name="survey")
cluster
"""
BLOCK = """
client = cluster.get_client()
future = client.submit(time.sleep, 600)
while not os.path.exists("go"): time.sleep(0.1)
"""
CLIPPED = """root => [...root.querySelectorAll("table, button, input")]
    .filter(it => it.getBoundingClientRect().right > root.getBoundingClientRect().right).length"""


def selection(page):
    return page.evaluate("getSelection().toString()")


def test_the_notebook_and_the_jobs_page_stay_usable_and_truthful(system, tmp_path):
    with jupyter_lab(START, BLOCK) as url, chromium() as browser:
        page = open_notebook(browser, url)
        command(page, "notebook:run-cell-and-select-next")
        view = page.locator(".jp-OutputArea-output").first
        workers, scale = view.get_by_label("Workers"), view.get_by_role("button", name="Scale")

        # Enter applies what was typed.
        workers.fill("1")
        workers.press("Enter")
        view.get_by_text("1 of 1 worker.").wait_for()
        assert list(system.queue().values()) == ["running"]
        assert view.evaluate(CLIPPED) == 0

        # A selection outlasts updates, which the axis of the timeline shows.
        address = view.get_by_text("drmaa://")
        address.select_text()
        axis = view.inner_text()
        wait_until(lambda: view.inner_text() != axis)
        assert selection(page) == address.inner_text()

        # On the Jobs page it also does in a part that changes, and the page says so.
        jobs = browser.new_page()
        jobs.goto(view.get_by_role("link").get_attribute("href").replace("/status", "/jobs"))
        jobs.locator("#timeline").get_by_text("draining").select_text()
        jobs.get_by_text("not updated until you click elsewhere").wait_for()
        assert selection(jobs) == "draining"
        page.bring_to_front()

        # No click is put off until a cell has ended.
        page.locator(".jp-Cell .cm-content").nth(1).click()
        command(page, "notebook:run-cell")
        view.get_by_text("The controls are off while a cell runs.").wait_for()
        assert scale.is_disabled()
        view.get_by_text("1 running, 0 pending").wait_for()
        (tmp_path / "go").touch()

        view.get_by_role("button", name="Close", exact=True).click()
        view.get_by_text("That would drop 1 unfinished task").wait_for()
        view.get_by_role("button", name="Keep running").click()
        view.get_by_text("Close the cluster?").wait_for(state="hidden")
        assert len(system.queue()) == 1

        # A kernel that is killed can say nothing, and yet both views do.
        notices = [each.get_by_text("Out of date") for each in (view, jobs)]
        assert not any(notice.is_visible() for notice in notices)
        psutil.Process(int((tmp_path / "pid").read_text())).kill()
        for notice in notices:
            notice.wait_for()
