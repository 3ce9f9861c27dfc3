"""Extra arguments for the workers, which are those of ``dask worker``."""

import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

import click
import dask.config
from distributed.cli.dask_worker import main as dask_worker

from ..errors import suggestion
from ..utils import checks

# A name must lead back to its job, and keys must stay out of process listings.
_RESERVED = {
    "--name": "workers are named after their jobs",
    "--nworkers": "use processes=",
    "--nprocs": "use processes=",
    "--scheduler-file": "the cluster gives the scheduler's address",
    "--pid-file": "use job_script_prologue=",
    **dict.fromkeys(["--tls-ca-file", "--tls-cert", "--tls-key"], "use security="),
}


def parse(arguments: Sequence[str]) -> dict[str, Any]:
    """Keywords for ``Nanny`` or ``Worker``, much as ``dask worker`` would make them."""
    return dict(dask_worker.make_context("dask worker", list(arguments)).params)


def with_our_preload(preloads: Sequence[str] = (), arguments: Sequence[Any] = ()) -> dict[str, Any]:
    """The given preloads, or else the configured ones, and then ours."""
    preloads = preloads or dask.config.get("distributed.worker.preload")
    arguments = arguments or dask.config.get("distributed.worker.preload-argv")
    one_list_each = bool(arguments) and not isinstance(arguments[0], str)
    return {
        "preload": [*checks.lines(preloads), "dask_drmaa.node.preload"],
        "preload_argv": [*arguments, *[[]] * one_list_each],
    }


def check(given: Any) -> tuple[str, ...]:
    """Refuse here what would otherwise fail on a node, after the wait in the queue."""
    arguments = [part for word in checks.words(given) for part in _apart(word)]
    known = [flag for each in dask_worker.params for flag in (*each.opts, *each.secondary_opts)]
    # A preload may add options of its own, and may exist only on the nodes.
    preloads = bool(take(arguments, "--preload")[0])
    for argument in arguments:
        flag = argument.partition("=")[0]
        if flag in _RESERVED:
            raise ValueError(f"{flag} cannot be set: {_RESERVED[flag]}")
        if flag.startswith("--") and flag not in known and not preloads:
            raise ValueError(f"dask worker has no option {flag}. {suggestion(flag, known)}")
    try:
        if not preloads:
            parse(["scheduler", *arguments])
    except click.ClickException as error:
        raise ValueError(error.format_message()) from None
    read_resources(*take(arguments, "--resources")[0])
    return tuple(arguments)


def _apart(argument: str) -> list[str]:
    """People write ``["--nthreads 2"]`` for ``["--nthreads", "2"]``."""
    if re.fullmatch(r"--[\w-]+( .*)? --\w.*", argument):
        return shlex.split(argument)
    match = re.fullmatch(r"(--[\w-]+) +(.*)", argument)
    return [match[1], match[2].strip("'\"")] if match else [argument]


def take(arguments: Sequence[str], flag: str) -> tuple[list[str], list[str]]:
    """Every value that is given to ``flag``, and the other arguments."""
    values, others = [], []
    remaining = iter(arguments)
    for argument in remaining:
        if argument == flag:
            values.append(next(remaining, ""))
        elif argument.startswith(f"{flag}="):
            values.append(argument.partition("=")[2])
        else:
            others.append(argument)
    return values, others


def read_resources(*values: str) -> dict[str, float]:
    """What values of ``--resources``, such as ``GPU=1,MEM=4e9``, come to together."""
    pairs = " ".join(values).replace(",", " ").split()
    return checks.resources(dict(pair.partition("=")[::2] for pair in pairs))


def write_resources(resources: Mapping[str, float]) -> str:
    return ",".join(f"{name}={amount!r}" for name, amount in resources.items())
