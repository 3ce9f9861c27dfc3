"""The options that several commands share, and the cluster keywords that they stand for.

Values stay text here. The cluster checks them, as it does those that come from Python.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import click

_F = TypeVar("_F", bound=Callable[..., Any])
_SCHEDULER_OPTIONS = ("host", "port", "contact_address", "dashboard_address")


def value(flag: str, help: str, **settings: Any) -> Callable[[_F], _F]:
    """Declare an option that takes one value."""
    return click.option(flag, metavar="VALUE", help=help, **settings)


def repeated(flag: str, help: str) -> Callable[[_F], _F]:
    """Declare an option whose values make a list."""
    return value(flag, f"{help}; repeatable", multiple=True, callback=_as_list)


def pairs(flag: str, help: str) -> Callable[[_F], _F]:
    """Declare an option whose values make a dict."""
    help = f"{help}; repeatable"
    return click.option(flag, metavar="NAME=VALUE", help=help, multiple=True, callback=_as_dict)


def switch(flag: str, keyword: str, to: bool, help: str, **settings: Any) -> Callable[[_F], _F]:
    """Declare a flag that sets a keyword. Without the flag, Dask's configuration decides."""

    def setting(_context: click.Context, _option: click.Parameter, given: bool) -> bool | None:
        return to if given else None

    return click.option(flag, keyword, is_flag=True, callback=setting, help=help, **settings)


def _as_list(_context: click.Context, _option: click.Parameter, texts: Any) -> list[str] | None:
    return list(texts) or None


def _as_dict(_context: click.Context, _option: click.Parameter, texts: Any) -> Any:
    for text in texts:
        if "=" not in text:
            raise click.UsageError(f"write NAME=VALUE, not {text!r}")
    return dict(text.split("=", 1) for text in texts) or None


def _together(*decorators: Callable[[Any], Any]) -> Callable[[_F], _F]:
    """Combine options into one decorator. The help lists them in this order."""

    def decorate(function: _F) -> _F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


class _BackendOption(click.Option):
    """Lists the backends only when help is shown, because finding plug-ins takes time."""

    def get_help_record(self, ctx: click.Context) -> tuple[str, str] | None:
        from ..backends import registry

        *others, last = registry.backend_names()
        self.help = f"auto, {', '.join(others)} or {last}"
        return super().get_help_record(ctx)


#: For every command that makes a cluster.
cluster = _together(
    value("--nodes", "nodes of each job (default: 1)"),
    value("--cores", "cores on each node"),
    value("--processes", "workers on each node"),
    value("--memory", "memory on each node, such as 8GiB"),
    value("--walltime", "time limit of each job, such as 2h or 01:30:00"),
    value("--gpus", "GPUs on each node"),
    value("--queue", "queue or partition"),
    value("--account", "account to charge"),
    value("--project", "Grid Engine's project; elsewhere, the account"),
    value("--job-name", "name of the jobs in the queue"),
    value("--parallel-environment", "Grid Engine: the parallel environment for several cores"),
    value("--memory-resource", "Grid Engine: the resource for memory"),
    value("--gpu-resource", "Grid Engine: the resource for GPUs"),
    value("--python", "the nodes' Python, or a command that starts it"),
    value("--script", "a script to run instead of our workers"),
    value("--interface", "the workers' network interface"),
    value("--local-directory", "scratch space on the nodes"),
    value("--death-timeout", "how long a worker tries to reach the scheduler"),
    value("--start-timeout", "how long a started job may take to connect"),
    value("--retry-timeout", "how long to retry when jobs that have worked fail (default: 30m)"),
    value("--max-idle", "give jobs back after this long without a task, until the next one"),
    value("--task-timeout", "end a task that runs for longer than this"),
    value("--task-duration", "start a task only in a job with this much time left"),
    value("--max-memory", "largest job to submit for a task that needs more than --memory"),
    value("--max-core-hours", "end the jobs when they have cost this much"),
    value("--backend", "", cls=_BackendOption),
    value("--dialect", "whose options an unrecognised libdrmaa takes"),
    value("--log-directory", "a directory that the nodes can write to"),
    value("--store-directory", "a shared directory for results (default: beside the logs)"),
    value("--max-store", "largest size of the stored results, or 0 for none (default: 10GiB)"),
    value("--max-jobs", "refuse to ask for more jobs than this (default: 10000)"),
    repeated("--job-extra-directives", "a native option, as in --job-extra-directives='-l ssd=1'"),
    repeated("--job-directives-skip", "leave out generated options that contain this"),
    repeated("--job-script-prologue", "a shell line to run before the workers"),
    repeated("--job-script-epilogue", "a shell line to run after the workers"),
    repeated("--worker-extra-args", "an argument for dask worker"),
    pairs("--env", "an environment variable of the jobs"),
    pairs("--resources", "a Dask resource of each worker"),
    value("--host", "address to listen on (default: all)"),
    value("--port", "port, or range such as 9000:9100 (default: any; 8786 with --no-tls)"),
    value("--contact-address", "the address that workers are given"),
    value("--dashboard-address", "where the dashboard listens (default: 127.0.0.1:8787)"),
    repeated("--share-with", "a user or @group who may read the dashboard and the logs"),
    switch("--login-shell", "login_shell", True, "run jobs in a login shell, for module and conda"),
    switch("--no-job-arrays", "job_arrays", False, "submit each job by itself"),
    switch("--no-nanny", "nanny", False, "do not restart workers"),
)
#: For a cluster whose scheduler runs in the command's own process.
foreground_cluster = _together(
    cluster,
    switch("--no-tls", "security", False, "let anyone connect and run code"),
    value("--name", "name of the cluster"),
)
bounds = _together(
    value("--minimum", "adapt, keeping at least this many workers"),
    value("--maximum", "adapt, up to this many workers"),
    value("--idle-timeout", "adapt, and keep idle jobs for this long"),
)
timeout = value("--timeout", "how long to wait in the queue (default: 10m)", default="10m")
as_json = click.option("--json", "as_json", is_flag=True, help="print JSON")


def pop_bounds(flags: dict[str, Any]) -> dict[str, Any]:
    """Remove the keywords of ``adapt()`` from a command's flags, and return them."""
    names = ("minimum", "maximum", "idle_timeout")
    return {name: flags.pop(name) for name in names if name in flags}


def cluster_keywords(flags: dict[str, Any]) -> dict[str, Any]:
    """Return the keywords of ``DRMAACluster`` for a command's flags."""
    keywords = {name: flags[name] for name in flags if name not in _SCHEDULER_OPTIONS}
    scheduler_options = {name: flags[name] for name in _SCHEDULER_OPTIONS if name in flags}
    return {**keywords, "scheduler_options": scheduler_options}


def check_size(flags: dict[str, Any], required: bool) -> None:
    """Raise unless the flags give a number of workers or bounds, and not both."""
    is_fixed, adapts = "workers" in flags, "minimum" in flags or "maximum" in flags
    if (is_fixed and adapts) or (required and not is_fixed and not adapts):
        raise click.UsageError(
            "give either a number of workers, or --minimum and --maximum to adapt"
        )
    if "idle_timeout" in flags and not adapts:
        raise click.UsageError("--idle-timeout goes with --minimum and --maximum")


def hint_for_native_option(flag: str) -> click.UsageError | None:
    """Return an error that names our equivalent of a submit command's option, such as sbatch's."""
    from ..backends import registry

    keywords, native = registry.foreign_options()
    name = flag.removeprefix("--").replace("-", "_")
    if keyword := keywords.get(name):
        return click.UsageError(f"there is no {flag} here: use --{keyword.replace('_', '-')}")
    if option := native.get(name):
        return click.UsageError(f"there is no {flag} here: use --job-extra-directives={option}")
    return None
