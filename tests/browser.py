"""A private JupyterLab, and a Chromium that drives it."""

import contextlib
import os
import shutil
import subprocess
import sys
import uuid
from pathlib import Path

import nbformat
from cells import wait_until
from cells.base import free_ports


@contextlib.contextmanager
def chromium(width=760, height=2400, **keywords):
    """Yield a browser's context, with the Chromium on the PATH."""
    from playwright.sync_api import sync_playwright  # only --browser needs it

    program = shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "Chromium is not installed. Run: scripts/install-batch-systems chromium"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program)
        context = browser.new_context(viewport={"width": width, "height": height}, **keywords)
        context.set_default_timeout(90_000)
        yield context


@contextlib.contextmanager
def jupyter_lab(*cells):
    """Serve a notebook with these cells from the working directory, and yield its URL."""
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    cells = list(map(nbformat.v4.new_code_cell, cells))
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), "cluster.ipynb")
    port, token, log = free_ports(20)[-1], uuid.uuid4().hex, Path("jupyter.log")
    options = [
        f"--ip=127.0.0.1 --port={port} --IdentityProvider.token={token} --no-browser --allow-root",
        "--expose-app-in-browser --LabApp.news_url=None --LabApp.extension_manager=readonly",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    command = [sys.executable, "-m", "jupyterlab", *" ".join(options).split()]
    env = {**os.environ, "JUPYTER_PORT_RETRIES": "0"}
    with log.open("w") as errors, subprocess.Popen(command, env=env, stderr=errors) as server:
        try:
            wait_until(lambda: "is running at" in log.read_text())
            yield f"http://127.0.0.1:{port}/doc/tree/cluster.ipynb?token={token}"
        finally:
            server.terminate()


def command(page, name, **arguments):
    """Start one of JupyterLab's commands, and do not wait for it."""
    script = "([name, arguments]) => { jupyterapp.commands.execute(name, arguments) }"
    page.evaluate(script, [name, arguments])


def open_notebook(context, url):
    """Return a page that shows the notebook alone, with its kernel ready."""
    page = context.new_page()
    page.goto(url)
    page.wait_for_function(
        "window.jupyterapp?.shell.currentWidget?.sessionContext?.kernelDisplayStatus === 'idle'"
    )
    page.evaluate("jupyterapp.shell.collapseLeft()")
    return page
