"""The user's source files are found, read once, and imported as they were pinned."""

import importlib
import os
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
from helpers import write_module

from dask_drmaa.utils import modules
from dask_drmaa.utils.pinning import PinnedImports
from dask_drmaa.utils.sources import DELETED, SourceWatcher


@pytest.fixture
def package(monkeypatch):
    """Give an empty package on ``sys.path``."""
    directory = Path("project", f"package_{uuid.uuid4().hex}").absolute()
    write_module(directory / "__init__.py", "")
    monkeypatch.syspath_prepend(directory.parent)
    return directory


@pytest.fixture
def pins(package, monkeypatch):
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    monkeypatch.setattr("multiprocessing.process._current_process._config", {})
    return PinnedImports({})


@pytest.mark.parametrize(
    "statement",
    [
        "import {0}.late",
        "import os, {0}.late as it  # why",
        "from {0} import late",
        "from {0}.late import VALUE",
        "from . import (\n        other as it,\n        late,\n    )",
        "from . import (  # why\n        late,\n    )",
        "from . import other, \\\n        late",
        "from .late import *",
        "if True: from . import late",
        "x = 1; import {0}.late",
    ],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_module_that_a_function_would_import_is_found_without_importing_it(
    package, statement, newline
):
    write_module(package / "late.py", "from . import later\nraise SystemExit")
    write_module(package / "later.py", "")
    write_module(package / "unnamed.py", "")
    text = f"if False:\n    {statement.format(package.name)}\n"
    (package / "model.py").write_text(text, newline=newline)
    importlib.import_module(f"{package.name}.model")
    found = {Path(path).stem for path in SourceWatcher().changes() if package.name in path}
    assert found == {"__init__", "model", "late", "later"}


def test_only_changes_are_reported_even_within_a_second(package):
    importlib.import_module(package.name)
    watcher, path = SourceWatcher(), package / "__init__.py"
    assert str(path) in watcher.changes()
    assert watcher.changes() == {}
    path.write_text("A = 1")
    assert watcher.changes() == {str(path): b"A = 1"}
    path.unlink()
    assert (watcher.changes(), watcher.changes()) == ({str(path): DELETED}, {})


def test_late_imports_are_found_in_namespace_packages(package):
    (package / "__init__.py").unlink()
    for name in ("late", "outer/inner/late"):
        write_module(package / f"{name}.py", "")
    write_module(
        package / "model.py", "def f():\n from . import late\n from .outer.inner import late"
    )
    importlib.import_module(f"{package.name}.model")
    found = {os.path.relpath(it, package) for it in SourceWatcher().changes() if package.name in it}
    assert found == {"model.py", "late.py", "outer/inner/late.py"}


def test_installed_packages_and_this_one_are_not_the_users_own():
    assert modules.is_own_source("/home/me/project/model.py")
    for path in (os.__file__, modules.__file__, "/apps/lib/site-packages/numpy/a.py", "/a/b.so"):
        assert not modules.is_own_source(path)


@pytest.mark.parametrize(
    "source",
    [
        "VALUE = 'é'".encode(),
        "\ufeffVALUE = 'é'\r\n".encode(),
        "# coding: latin-1\nVALUE = 'é'".encode("latin-1"),
    ],
    ids=["plain", "with a BOM", "latin-1"],
)
def test_a_pinned_source_is_imported_and_leaves_no_bytecode_for_the_file(package, pins, source):
    (path := package / "model.py").write_text("VALUE = 'edited'")
    pins.sources[str(path)] = source
    model = importlib.import_module(f"{package.name}.model")
    assert (model.VALUE, model.__file__) == ("é", str(path))
    assert not Path(model.__cached__).exists()


def test_bytecode_of_an_earlier_version_of_the_same_size_and_second_is_not_used(package, pins):
    path, name = package / "model.py", f"{package.name}.model"
    for value in (1, 2):
        path.write_text(f"VALUE = {value}")
        pins.sources[str(path)] = path.read_bytes()
        assert importlib.import_module(name).VALUE == value  # noqa: SIM300
        del sys.modules[name]


def test_code_that_a_task_generates_in_a_directory_of_its_own_is_not_pinned(pins, monkeypatch):
    write_module(f"generated/{(name := f'kernel_{uuid.uuid4().hex}')}.py", "")
    monkeypatch.syspath_prepend("generated")
    importlib.import_module(name)
    assert pins.sources == {}


def test_the_import_hook_imports_nothing_itself():
    # It would be called for that import too, which on Python 3.13 breaks sysconfig.
    code = """if True:
        import sys
        from dask_drmaa.utils.pinning import PinnedImports
        PinnedImports({})
        before = set(sys.modules)
        import colorsys
        print(*set(sys.modules) - before)
    """
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "colorsys\n"
