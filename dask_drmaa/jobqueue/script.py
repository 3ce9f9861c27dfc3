"""Translate the keywords that dask-jobqueue writes into its job script, for a shell to read."""

import os
import re
import shlex
import sys
from collections.abc import Iterator
from typing import Any

import dask.config

from ..config import worker_args
from .settings import LIKE_BASH, Settings

_USUAL_COMMAND = "distributed.cli.dask_worker"
#: ``$NAME``, ``${NAME}``, or ``${NAME:-text}``.
_VARIABLE = r"\$(?:([A-Za-z_]\w*)|\{([A-Za-z_]\w*)(?::?-([^${}`]*))?\})"
#: Logs a prologue line that fails, and continues. Programs for dask-jobqueue rely on continuing.
_CONTINUE_ON_ERROR = """trap 'echo "Status $? at: $BASH_COMMAND" >&2' ERR"""


def keywords(settings: Settings, prologue: list[str], processes: int) -> dict[str, Any]:
    """Return the keywords of ``DRMAACluster`` that decide what runs inside a job.

    ``prologue`` is the user's, without any directives at its head.
    """
    shell, flags = settings["shebang"] or ("bash", "")
    if shell in LIKE_BASH and prologue:
        settings.warnings.append(f"job_script_prologue runs in bash, not in {shell}.")
    if prologue and not re.search(r"(?<!\S)-[a-z]*e", flags):
        prologue = [_CONTINUE_ON_ERROR, *prologue, "trap - ERR"]
    arguments = shlex.split(" ".join(settings["worker_extra_args"]))
    directories, arguments = worker_args.take(arguments, "--local-directory")
    usual = settings["local_directory"] or dask.config.get("temporary-directory", None)
    scratch = str(directories[-1] if directories else usual or "")
    advice = "Set a variable in job_script_prologue, and name it here."
    _require_plain("local_directory", re.sub(_VARIABLE, "", scratch), advice)
    prologue = [*prologue, *_default_variables(scratch)]
    translated: dict[str, Any] = {
        "job_script_prologue": prologue,
        "python": _python(settings["python"]),
        "local_directory": re.sub(_VARIABLE, r"${\1\2}", scratch) or None,
        "worker_extra_args": arguments,
    }
    if re.search(r"(?<!\S)(-[a-z]*l|--login)", flags):
        translated["login_shell"] = True
    if settings["worker_command"] in (None, _USUAL_COMMAND):
        advice = "Write the value itself, or start the worker from script=."
        _require_plain("worker_extra_args", " ".join(arguments), advice)
    else:
        translated["job_script_prologue"] = [*prologue, _own_command(settings, processes)]
        translated["template"] = {"remoteCommand": "worker_command"}
        translated["worker_extra_args"] = ()
    return translated


def _default_variables(directory: str) -> Iterator[str]:
    """Yield shell lines that set each variable in ``directory`` on a node that lacks it.

    Otherwise the job would make a directory that is literally named ``$SCRATCH``.
    """
    for variable in re.finditer(_VARIABLE, directory):
        name = variable[1] or variable[2]
        value = os.environ.get(name, "") if variable[3] is None else variable[3]
        yield f"{name}=${{{name}:-{shlex.quote(value)}}}"


def _python(command: str | None) -> str | list[str] | None:
    """Wrap the command in bash if it needs the node's shell, as ``$PREFIX/bin/python`` does."""
    if command and re.search(r"[$`;&|]|^\w+=|\s~", command):
        return ["/bin/bash", "-c", f'{command} "$@"', "python"]
    return command


def _own_command(settings: Settings, processes: int) -> str:
    """Return a shell function that runs ``worker_command``. It gets the scheduler's address."""
    options = {
        # Without the letters, Dask would take Slurm's 123_4 for a number.
        "--name": '"job-$DRMAA_JOB_ID"',
        "--nthreads": settings["cores"] // processes,
        "--memory-limit": settings["memory"] // processes,
        "--death-timeout": f"{settings['death_timeout'] or 60:g}",
        "--local-directory": '"$DASK_TEMPORARY_DIRECTORY"',
        "--interface": settings["interface"],
    }
    words = [
        settings["python"] or shlex.quote(sys.executable),
        f'-m {settings["worker_command"]} "$@"',
        *(f"{flag} {value}" for flag, value in options.items() if value),
        *settings["worker_extra_args"],
    ]
    return f"worker_command() {{\n    {' '.join(words)}\n}}"


def _require_plain(name: str, text: str, advice: str) -> None:
    """Raise if ``text`` holds a variable or a command, which no shell would expand."""
    if found := re.search(r"(\$[\w({]|`)\S*", text):
        raise ValueError(
            f"Bad {name}: no shell reads it here, so it cannot hold {found[0]}. {advice}"
        )
