"""One computation runs one version of the user's code, whatever is edited meanwhile."""

import concurrent.futures
import importlib
import inspect
import multiprocessing
import shutil
import sys
import uuid
from pathlib import Path

import distributed
import pytest
from cells import wait_until
from helpers import end_all_jobs, write_module

NEW = "def answer(*_): return 'new'"


@pytest.fixture
def model(own_module):
    return own_module("def answer(*_): return 'old'")


def edit(module, text=NEW):
    Path(module.__file__).write_text(text)


def on_each_worker(client, function):
    names = [worker["name"] for worker in client.cluster.controller.workers().values()]
    return client.gather([client.submit(function, name, workers=[name]) for name in names])


@pytest.mark.core
@pytest.mark.on("gridengine", "slurm", "detached")
def test_a_job_that_starts_after_an_edit_runs_the_code_that_was_submitted(system, model, warned):
    cluster = system.cluster()
    futures = system.client(cluster).map(model.answer, range(4))
    edit(model)
    cluster.scale(2)
    assert [future.result(90) for future in futures] == ["old"] * 4
    assert not warned("edited")


@pytest.mark.core
@pytest.mark.on("gridengine", "detached")
def test_work_after_an_edit_says_that_it_runs_the_old_code_until_a_restart(
    system, model, own_module, warned
):
    unused = own_module("")
    cluster, client = system.running(1)
    held = client.submit(model.answer)
    assert held.result() == "old"
    edit(unused)
    edit(model)
    cluster.scale(2)
    cluster.wait_for_workers(2)
    assert not warned()

    assert on_each_worker(client, model.answer) == ["old", "old"]
    [warning] = wait_until(warned)
    assert model.__file__ in warning
    assert "client.restart()" in warning
    client.restart()
    assert set(client.run(model.answer).values()) == {"new"}
    assert on_each_worker(client, model.answer) == ["new", "new"]
    assert len(warned()) == 1


def test_an_edit_is_taken_up_when_nothing_has_the_old_code(system, model, own_module, warned):
    other = own_module("def answer(*_): return 'old'")
    cluster, client = system.running(1)
    held = client.submit(model.answer)
    assert held.result() == "old"
    edit(other)  # no worker has imported it
    assert client.submit(other.answer).result() == "new"

    del held
    end_all_jobs(system, cluster)
    edit(model)
    future = client.submit(model.answer, 1)
    edit(model, "raise SyntaxError")
    cluster.scale(1)
    assert (future.result(90), warned()) == ("new", [])


def test_a_result_that_is_computed_again_has_its_own_version(system, model):
    cluster, client = system.running(1, max_store=0)
    future = client.submit(model.answer)
    distributed.wait(future)
    edit(model)
    client.restart_workers(list(cluster.scheduler.workers))
    assert future.result(60) == "old"


@pytest.mark.core
def test_packages_keep_their_files_their_late_imports_and_their_source(system, monkeypatch):
    name = f"package_{uuid.uuid4().hex}"
    package = Path("project", name).absolute()
    write_module(package / "__init__.py", "")
    write_module(package / "deep/late.py", "VALUE = 'old'")
    write_module(package / "gone.py", "VALUE = 'old'")
    write_module(package / "never.py", "SECRET = 1")
    write_module(
        package / "model.py",
        """
        import inspect, pathlib
        def answer():
            from . import gone
            from .deep.late import VALUE
            data = pathlib.Path(__file__).with_name("data.txt").read_text()
            return VALUE, gone.VALUE, data, inspect.getsource(answer)
        """,
    )
    (package / "data.txt").write_text("data")
    monkeypatch.syspath_prepend(package.parent)
    model = importlib.import_module(f"{name}.model")
    source, cluster = inspect.getsource(model.answer), system.cluster()
    client = system.client(cluster)
    future = client.submit(model.answer)
    for path in (package / "deep/late.py", package / "model.py"):
        path.write_text("VALUE = 'new'")
    (package / "gone.py").unlink()
    cluster.scale(1)
    assert future.result(90) == ("old", "old", "data", source)
    assert str(package / "never.py") not in client.sync(client.scheduler.drmaa_pinned_sources)


def test_a_module_that_only_workers_import_has_one_version_too(system, monkeypatch, warned):
    write_module("project/by_name.py", "VALUE = 'old'")
    monkeypatch.syspath_prepend(Path("project").absolute())

    def answer(_):
        return importlib.import_module("by_name").VALUE

    cluster, client = system.running(1)
    held = client.submit(answer, 0)
    assert held.result() == "old"
    write_module("project/by_name.py", "VALUE = 'new'")
    cluster.scale(2)
    cluster.wait_for_workers(2)
    assert on_each_worker(client, answer) == ["old", "old"]
    wait_until(lambda: warned("by_name.py has been edited"))


def test_plug_ins_and_process_pools_of_a_late_job_get_the_pinned_code(system, own_module):
    model = own_module(
        """
        import distributed
        def answer(): return "old"
        class Plugin(distributed.WorkerPlugin):
            def setup(self, worker): worker.answer = answer()
        """
    )

    def in_pool():
        with concurrent.futures.ProcessPoolExecutor(
            1, multiprocessing.get_context("spawn")
        ) as pool:
            return pool.submit(model.answer).result(), distributed.get_worker().answer

    cluster = system.cluster()
    client = system.client(cluster)
    client.register_plugin(model.Plugin())
    future = client.submit(in_pool)
    edit(model, Path(model.__file__).read_text().replace("old", "new"))
    cluster.scale(1)
    assert future.result(90) == ("old", "old")


def test_an_editable_install_is_pinned(system, monkeypatch):
    """Its finder is like that of setuptools, and its directory is not on ``sys.path``."""
    name = f"installed_{uuid.uuid4().hex}"
    write_module(source := Path(f"checkout/{name}/__init__.py").absolute(), "VALUE = 'old'")
    write_module(
        "site/__editable___finder.py",
        f"""
        import importlib.util, sys
        class Finder:
            def find_spec(name, path=None, target=None):
                if name == {name!r}:
                    return importlib.util.spec_from_file_location(name, {str(source)!r})
        sys.meta_path.append(Finder)
        """,
    )
    write_module(
        "site/user.py",
        f"""
        import __editable___finder
        def answer():
            import {name}
            return {name}.VALUE, {name}.__file__
        """,
    )
    monkeypatch.syspath_prepend(Path("site").absolute())
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    cluster = system.cluster()
    future = system.client(cluster).submit(importlib.import_module("user").answer)
    shutil.copy("site/user.py", source)
    cluster.scale(1)
    assert future.result(90) == ("old", str(source))


def test_a_reload_and_upload_file_bring_the_new_code(system, model, warned):
    cluster, client = system.running(1)
    held = client.submit(model.answer)
    assert held.result() == "old"
    edit(model)
    client.run(lambda: importlib.reload(model) and None)
    cluster.scale(2)
    cluster.wait_for_workers(2)
    assert on_each_worker(client, model.answer) == ["new", "new"]

    for value in (1, 22):
        write_module("sent.py", f"VALUE = {value}")
        client.upload_file("sent.py")
        assert client.submit(lambda: sys.modules["sent"].VALUE, pure=False).result() == value
    assert not warned()


def test_a_client_of_plain_dask_gets_one_version_and_the_warning(system, model):
    cluster, _ = system.running(1, security=False)
    directory = str(Path(model.__file__).parent)
    program = f"""
import sys, time, warnings, distributed
sys.path.append({directory!r})
import {model.__name__} as model
with distributed.Client({cluster.scheduler_address!r}) as client:
    with warnings.catch_warnings(record=True) as caught:
        held = client.submit(model.answer)
        print(held.result())
        open(model.__file__, "w").write({NEW!r})
        client.restart_workers(list(client.nthreads()))
        print(client.submit(model.answer, 1).result())
        while not any("has been edited" in str(it.message) for it in caught):
            time.sleep(0.05)
"""
    driver = system.spawn(sys.executable, "-c", program)
    assert (driver.communicate(timeout=90)[0], driver.returncode) == ("old\nold\n", 0)


@pytest.mark.on("gridengine+process")
def test_a_short_script_is_warned_of_an_edit_and_of_another_checkout(system, model):
    cluster, client = system.running(1)
    assert client.submit(model.answer).result() == "old"
    write_module(f"checkout/{model.__name__}.py", NEW)
    for directory, words in [
        (Path(model.__file__).parent, "has been edited"),
        (Path(model.__file__).parent, "has been edited"),
        (Path("checkout").absolute(), "a client has other code"),
    ]:
        edit(model, f"{NEW}  # {uuid.uuid4()}")
        driver = system.driver(
            f"""
            sys.path.insert(0, {str(directory)!r})
            from {model.__name__} import answer
            client = DRMAACluster.from_name({cluster.name!r}).get_client()
            print(client.submit(answer, 1).result())
            """
        )
        output, errors = driver.communicate(timeout=60)
        assert (output, words in errors) == ("old\n", True), errors
        assert errors.count("has been edited") <= 2  # the one that was still ongoing, and its own


def test_a_module_that_becomes_a_package_is_an_edit_too(system, model, warned):
    cluster = system.cluster()
    client, path = system.client(cluster), Path(model.__file__)
    future = client.submit(model.answer)
    path.unlink()
    write_module(path.with_suffix("") / "__init__.py", NEW)
    cluster.scale(1)
    assert (future.result(90), client.submit(model.answer, 1).result()) == ("old", "old")
    wait_until(lambda: warned(f"{path} has been edited"))
    client.restart()
    assert client.submit(model.answer).result() == "new"
