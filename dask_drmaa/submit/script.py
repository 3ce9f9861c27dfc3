"""The job script. All of the user's text is in here, quoted, and none in what is submitted."""

import re
import shlex
from collections.abc import Mapping, Sequence
from shlex import quote

from ..spec import worker_args
from ..spec.job import JobSpec
from ..state.jobs import ID


def job_script(
    spec: JobSpec, job_id: str, private: str | None, redirects: Mapping[int, str], run: list[str]
) -> str:
    """``job_id`` is as a shell in the job spells it, and ``run`` starts the workers.

    Without a ``private`` folder, the job starts in one with copies of its files. ``redirects``
    are the logs that the script opens itself, by file descriptor.
    """
    enter = f"cd -- {quote(spec.attributes['workingDirectory'])}"
    lines = [
        "#!/bin/bash",
        f'export DRMAA_JOB_ID="{job_id}" DRMAA_JOB_START=$(date +%s)',
        f"drmaa_private={quote(private) if private else '$PWD'}",
        *(f"exec {fd}>>{_with_id(path)} || exit" for fd, path in redirects.items()),
        'echo "Job $DRMAA_JOB_ID started on $HOSTNAME" >&2',
        'export PATH TMPDIR="${TMPDIR:-/tmp}"',
        "# Under a limit on address space, each thread would otherwise reserve much of it.",
        '[ "$(ulimit -v)" = unlimited ] || { ulimit -Ss 8192; export MALLOC_ARENA_MAX=2; }',
        *(f"export {name}={quote(value)}" for name, value in spec.env.items()),
        f"{enter} || exit" if private else f"{enter} 2>/dev/null",
        *_prologue(spec.job_script_prologue),
        f"drmaa_scratch={_expanding(spec.local_directory)}",
        'mkdir -p -- "$drmaa_scratch" || exit',
        'drmaa_scratch=$(mktemp -d -- "$drmaa_scratch/dask-XXXXXX") || exit',
        """trap 'rm -rf -- "$drmaa_scratch"' EXIT""",
        *run,
        "drmaa_status=$?",
        *spec.job_script_epilogue,
        'exit "$drmaa_status"',
    ]
    return "\n".join(lines) + "\n"


def our_workers(spec: JobSpec, address: str, memory: int, settings: str) -> list[str]:
    """Everything comes by arguments and standard input, which pass through any wrapper."""
    flags = {
        "--nworkers": spec.processes,
        "--nthreads": spec.threads,
        "--memory-limit": memory // spec.processes,
        "--resources": worker_args.write_resources(spec.resources),
        "--interface": spec.interface,
        "--death-timeout": f"{spec.death_timeout:g}",
        "--dashboard-address": "127.0.0.1:0",
    }
    arguments = [f"{flag}={value}" for flag, value in flags.items() if value]
    arguments += ["--no-dashboard", "--nanny" if spec.nanny else "--no-nanny"]
    every_gpu = ",".join(map(str, range(spec.gpus))) if spec.processes > 1 else ""
    gpus = f'"${{CUDA_VISIBLE_DEVICES:-{every_gpu}}}"' if spec.gpus else "''"
    return [
        f'{shlex.join(spec.python)} -m dask_drmaa.node "$DRMAA_JOB_ID" "$DRMAA_JOB_START" \\',
        f'    {gpus} {quote(address)} --local-directory="$drmaa_scratch" \\',
        f'    {shlex.join([*arguments, *spec.worker_extra_args])} < "$drmaa_private/{settings}"',
    ]


def own_program(program: str, address: str, settings: str, extra: Sequence[str]) -> list[str]:
    """``program`` is already shell. Dask's own commands find the credentials in ``settings``."""
    return [
        f'export DASK_CONFIG="$drmaa_private/{settings}" PATH="$PATH:$drmaa_private"',
        'export DASK_TEMPORARY_DIRECTORY="$drmaa_scratch"',
        f"{program} {shlex.join([address, *extra])}",
    ]


def wrapper(python: Sequence[str], module: str) -> bytes:
    """A command for the user's script, in case the job's PATH has none of that name."""
    return f'#!/bin/sh\nexec {shlex.join(python)} -m {module} "$@"\n'.encode()


def _prologue(lines: Sequence[str]) -> list[str]:
    # Unlike set -e, this spares sourced files and shell functions, where failures are routine.
    stop = """trap 'drmaa_status=$?; [ "${#BASH_SOURCE[@]}" -gt 1 ] || exit $drmaa_status' ERR"""
    return [stop, *lines, "trap - ERR"] if lines else []


def _with_id(path: str) -> str:
    return '"$DRMAA_JOB_ID"'.join(map(quote, path.split(f"{ID}job")))


def _expanding(path: str) -> str:
    """``$NAME`` and a leading ``~`` expand on the node. All else stays, unset names too."""
    parts = re.split(r"(\$[A-Za-z_]\w*|\$\{[A-Za-z_]\w*\})", re.sub("^~(?=/|$)", "$HOME", path))
    return "".join(
        f"""${{{part.strip("${}")}-{quote(part)}}}""" if index % 2 else quote(part)
        for index, part in enumerate(parts)
        if part
    )
