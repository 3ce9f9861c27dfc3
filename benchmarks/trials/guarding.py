"""What it costs to look after tasks: time limits, fitting tasks to jobs, and pinning their code."""

import importlib
import inspect
import statistics
import sys
import textwrap
from functools import partial
from pathlib import Path
from time import perf_counter

from . import computing
from .common import cluster_with

_ALL_ON = {"task_timeout": "1h", "task_duration": "1s", "max_memory": "8GB", "walltime": "2h"}


def small_tasks():
    name = "3,000 small tasks, s"
    measures = {name: partial(computing.seconds, computing.WORKS[name])}
    on, off = computing.compare(measures, 15, [_ALL_ON, {}])
    return {"3,000 small tasks: with the keywords, over without": on[name] / off[name]}


def _first_result(directory, modules):
    """Return the seconds from a first submission to its result, with a worker that is up."""
    package = Path(directory, name := f"package{len(sys.path)}").absolute()
    package.mkdir(parents=True)
    for number in range(modules):
        (package / f"module{number}.py").write_text(inspect.getsource(textwrap))
    imports = "".join(f"from . import module{number}\n" for number in range(modules))
    (package / "__init__.py").write_text(f"{imports}def answer(): return 42")
    sys.path.append(str(package.parent))
    sys.dont_write_bytecode = False
    answer = importlib.import_module(name).answer
    with cluster_with(n_workers=1) as cluster, cluster.get_client() as client:
        client.wait_for_workers(1)
        began = perf_counter()
        assert client.submit(answer).result() == 42
        seconds = perf_counter() - began
    for module in [it for it in sys.modules if it.partition(".")[0] == name]:
        del sys.modules[module]
    return seconds


def start(modules):
    """Compare a package of the user's own with the same one installed, which is not pinned."""
    runs = [[_first_result(it, modules) for it in ("project", "site-packages")] for _ in range(7)]
    own, installed = map(statistics.median, zip(*runs, strict=True))
    return {f"first result with {modules} own modules, s": own, "  installed, s": installed}
