"""Flags, and the cluster keywords that they stand for. The cluster checks their values."""

import itertools
import re
from typing import Any

import click
from click import UsageError

from .. import __version__

_DESCRIPTIONS = {
    "serve": "Start a Dask scheduler and workers, and run until interrupted.",
    "demo": "Compute something on two workers, on the batch system if there is one.",
    "doctor": "Check each step from libdrmaa to a working worker, with one real job.",
    "start": "Start a cluster that outlives this command, or attach to it.",
    "list": "Show the detached clusters.",
    "status": "Show a detached cluster's jobs, its usage and its latest warnings.",
    "scale": "Set the size of a detached cluster.",
    "logs": "Print the log of a detached cluster's scheduler.",
    "stop": "End a detached cluster and all its jobs.",
}
_COMMANDS = [name for name in _DESCRIPTIONS if name != "serve"]
_MAKE_A_CLUSTER = ("serve", "demo", "doctor", "start")
_TAKE_A_NAME = ("start", "status", "scale", "logs", "stop")
_SINGLE = {
    "nodes": "nodes of each job (default: 1)",
    "cores": "cores on each node",
    "processes": "workers on each node",
    "memory": "memory on each node, such as 8GiB",
    "walltime": "time limit of each job, such as 2h or 01:30:00",
    "gpus": "GPUs on each node",
    "queue": "queue or partition",
    "account": "account to charge",
    "project": "Grid Engine's project; elsewhere, the account",
    "job-name": "name of the jobs in the queue",
    "parallel-environment": "Grid Engine: what to ask several cores from",
    "memory-resource": "Grid Engine: the resource for memory",
    "gpu-resource": "Grid Engine: the resource for GPUs",
    "python": "the nodes' Python, or a command that starts it",
    "script": "a script to run instead of our workers",
    "interface": "the workers' network interface",
    "local-directory": "scratch space on the nodes",
    "death-timeout": "how long a worker tries to reach the scheduler",
    "start-timeout": "how long a started job may take to connect",
    "retry-timeout": "how long to keep trying when jobs that have worked fail (default: 30m)",
    "max-idle": "give jobs back after this long without a task, until the next one",
    "max-core-hours": "end the jobs when they have cost this much",
    "backend": "auto, drmaa, slurm, htcondor, pbs, lsf, allocation or local",
    "dialect": "whose options an unrecognised libdrmaa takes",
    "log-directory": "a directory that the nodes can write to",
    "name": "name of the cluster",
    "max-jobs": "refuse to ask for more jobs than this (default: 10000)",
}
_REPEATED = {
    "job-extra-directives": "a native option, as in --job-extra-directives='-l ssd=1'",
    "job-directives-skip": "leave out generated options that contain this",
    "job-script-prologue": "a shell line to run before the workers",
    "job-script-epilogue": "a shell line to run after them",
    "worker-extra-args": "an argument for dask worker",
}
_PAIRS = {
    "env": "an environment variable of the jobs",
    "resources": "a Dask resource of each worker",
}
_SCHEDULER_JOB = {
    "scheduler-job": "run the scheduler in a job with this keyword, as in walltime=2d"
}
#: Each with the keyword that it sets, and the value.
_SWITCHES = {
    "login-shell": ("login_shell", True, "run jobs in a login shell, for module and conda"),
    "no-job-arrays": ("job_arrays", False, "submit each job by itself"),
    "no-nanny": ("nanny", False, "restart no worker"),
    "no-tls": ("security", False, "let anyone connect and run code"),
}
_OF_SCHEDULER = {
    "host": "address to listen on (default: all)",
    "port": "port, or range such as 9000:9100 (default: any; 8786 with --no-tls)",
    "contact-address": "the address that workers are given",
    "dashboard-address": "where the dashboard listens (default: 127.0.0.1:8787)",
}
_BOUNDS = {
    "minimum": "adapt, keeping at least this many workers",
    "maximum": "adapt, up to this many workers",
    "idle-timeout": "adapt, and keep idle jobs for this long",
}
_TIMEOUT = {"timeout": "how long to wait in the queue (default: 10m)"}
_OF_COMMANDS = {
    "serve": {
        **_BOUNDS,
        "connection-file": "the file that clients connect with (default: dask-drmaa.json)",
    },
    "demo": _TIMEOUT,
    "doctor": _TIMEOUT,
    "start": {
        **_BOUNDS,
        **_SCHEDULER_JOB,
        "unused-timeout": "end after this long with no client, task or result (default: 1h)",
        "connection-file": "also write a file for dask_drmaa.connect()",
    },
    "scale": {
        **_BOUNDS,
        "pool": "the pool to scale, if not the default one",
        "max-core-hours": "a new limit on what the jobs may cost",
    },
}
_OWN = ("cluster", "workers", "minimum", "maximum", "idle_timeout", "timeout", "pool", "as_json")


def parse(argv: list[str]) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """The command, its own arguments, and the cluster's keywords."""
    name, rest = (argv[0], argv[1:]) if argv and argv[0] in _COMMANDS else ("serve", argv)
    try:
        keywords = {key: it for key, it in _read(name, rest).items() if it not in (None, ())}
    except click.NoSuchOption as error:
        raise _as_for_sbatch(error.option_name) or error from None
    for flag, (keyword, value, _) in _SWITCHES.items():
        if keywords.pop(flag.replace("-", "_"), False):
            keywords[keyword] = value
    for key, values in keywords.items():
        if isinstance(values, tuple):
            is_dict = key.replace("_", "-") in _PAIRS | _SCHEDULER_JOB
            keywords[key] = _pairs(values) if is_dict else list(values)
    keys = [flag.replace("-", "_") for flag in _OF_SCHEDULER]
    keywords["scheduler_options"] = {key: keywords.pop(key) for key in keys if key in keywords}

    own = {key: keywords.pop(key) for key in _OWN if key in keywords}
    sizes = ("workers" in own) + bool(own.keys() & {"minimum", "maximum"})
    needs_size = name == "serve" or (name == "scale" and "max_core_hours" not in keywords)
    if sizes > 1 or (needs_size and not sizes):
        raise UsageError("give either a number of workers, or --minimum and --maximum to adapt")
    if "idle_timeout" in own and not own.keys() & {"minimum", "maximum"}:
        raise UsageError("--idle-timeout goes with --minimum and --maximum")
    return name, own, keywords


def _read(name: str, words: list[str]) -> dict[str, Any]:
    texts = dict(_OF_COMMANDS.get(name, {}))
    if name in _MAKE_A_CLUSTER:
        texts |= _SINGLE | _REPEATED | _PAIRS | _OF_SCHEDULER
    if name == "start":
        del texts["name"]
    for flag, word in itertools.pairwise(words):
        # click would take the next flag for the value that someone forgot.
        if flag.startswith("--") and flag[2:] in texts and re.fullmatch(r"-[^\s\d.]\S*", word):
            raise UsageError(f"{flag} needs a value. If that starts with a dash: {flag}={word}")

    settings = {"help_option_names": ["-h", "--help"], "max_content_width": 100}
    command = click.Command(name, settings, help=_DESCRIPTIONS[name])
    for flag, text in texts.items():
        pairs = flag in _PAIRS | _SCHEDULER_JOB
        many = pairs or flag in _REPEATED
        text += "; repeatable" if many else ""
        metavar = "NAME=VALUE" if pairs else "VALUE"
        click.option(f"--{flag}", metavar=metavar, multiple=many, help=text)(command)
    for flag, (*_, text) in _SWITCHES.items() if name in _MAKE_A_CLUSTER else ():
        hidden = (name, flag) == ("start", "no-tls")  # it is refused, with the reason
        click.option(f"--{flag}", is_flag=True, help=text, hidden=hidden)(command)
    if name in ("list", "status"):
        click.option("--json", "as_json", is_flag=True, help="print JSON")(command)
    if name in _TAKE_A_NAME:
        click.argument("cluster", metavar="NAME")(command)
    if name in ("start", "scale"):
        click.argument("workers", required=False, type=_workers)(command)
    click.version_option(__version__, message="dask-drmaa %(version)s")(command)
    if name != "serve":
        return command.make_context(f"dask-drmaa {name}", list(words)).params
    usage = "(WORKERS | --maximum N | COMMAND)"
    click.argument("workers", required=False, type=_workers_or_command, metavar=usage)(command)
    # click leaves the lines of a paragraph as they are if it starts with \b.
    command.epilog = "\b\nCommands:" + "".join(f"\n  {it:8}{_DESCRIPTIONS[it]}" for it in _COMMANDS)
    return command.make_context("dask-drmaa", list(words)).params


def _as_for_sbatch(flag: str) -> UsageError | None:
    from ..backends import registry

    keywords, native = registry.foreign_options()
    name = flag.removeprefix("--").replace("-", "_")
    if keyword := keywords.get(name):
        return UsageError(f"there is no {flag} here: use --{keyword.replace('_', '-')}")
    if option := native.get(name):
        return UsageError(f"there is no {flag} here: use --job-extra-directives={option}")
    return None


def _pairs(texts: tuple[str, ...]) -> dict[str, str]:
    for text in texts:
        if "=" not in text:
            raise UsageError(f"write NAME=VALUE, not {text!r}")
    return dict(text.split("=", 1) for text in texts)


def _workers(text: str) -> int:
    if not text.isdecimal():
        raise UsageError(f"{text!r} is not a number of workers")
    return int(text)


def _workers_or_command(text: str) -> int:
    if text in _COMMANDS:
        raise UsageError(f"put {text} before the options")
    if not text.isdecimal():
        raise UsageError(f"{text!r} is not a number of workers, demo or doctor, or another command")
    return int(text)
