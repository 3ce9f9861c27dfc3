"""Check and read the extra arguments for workers, which are those of ``dask worker``."""

import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

import click
import dask.config
from distributed.cli.dask_worker import main as dask_worker

from ..errors import suggestion
from ..utils import checks

#: Flags that the user may not give, each with the advice to show. A worker's name must identify its
#: job, and TLS keys must stay out of process listings.
_RESERVED = {
    "--name": "workers are named after their jobs",
    "--nworkers": "use processes=",
    "--nprocs": "use processes=",
    "--scheduler-file": "the cluster gives the scheduler's address",
    "--pid-file": "use job_script_prologue=",
    **dict.fromkeys(["--tls-ca-file", "--tls-cert", "--tls-key"], "use security="),
}


def parse(arguments: Sequence[str]) -> dict[str, Any]:
    """Return keywords for ``Nanny`` or ``Worker``, much as ``dask worker`` would make them."""
    return dict(dask_worker.make_context("dask worker", list(arguments)).params)


def with_our_preload(preloads: Sequence[str] = (), arguments: Sequence[Any] = ()) -> dict[str, Any]:
    """Return the keywords that run our preload after the given, or else the configured, ones."""
    preloads = preloads or dask.config.get("distributed.worker.preload")
    arguments = arguments or dask.config.get("distributed.worker.preload-argv")
    if arguments and not isinstance(arguments[0], str):  # each preload has a list of its own
        arguments = [*arguments, []]
    return {
        "preload": [*checks.lines(preloads), "dask_drmaa.node.preload"],
        "preload_argv": list(arguments),
    }


def check(given: Any) -> tuple[str, ...]:
    """Return the arguments as separate words, or raise if ``dask worker`` would refuse them.

    Otherwise a mistake would show only on a node, after the wait in the queue.
    """
    arguments = [part for word in checks.words(given) for part in _split(word)]
    known = [flag for param in dask_worker.params for flag in (*param.opts, *param.secondary_opts)]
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


def _split(argument: str) -> list[str]:
    """Split a flag from its value, since users write ``"--nthreads 2"`` as one argument."""
    if re.fullmatch(r"--[\w-]+( .*)? --\w.*", argument):
        return shlex.split(argument)
    match = re.fullmatch(r"(--[\w-]+) +(.*)", argument)
    return [match[1], match[2].strip("'\"")] if match else [argument]


def take(arguments: Sequence[str], flag: str) -> tuple[list[str], list[str]]:
    """Return every value that is given to ``flag``, and the other arguments."""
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
    """Merge values of ``--resources``, such as ``GPU=1,MEM=4e9``, into one dict."""
    pairs = " ".join(values).replace(",", " ").split()
    return checks.resources(dict(pair.partition("=")[::2] for pair in pairs))


def write_resources(resources: Mapping[str, float]) -> str:
    """Return the resources as a value for ``--resources``."""
    return ",".join(f"{name}={amount!r}" for name, amount in resources.items())
