"""The job script. All of the user's text is in here, quoted, and none in what is submitted."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from shlex import quote

from .jobs import ID
from .options import JobOptions


@dataclass(frozen=True)
class Script:
    options: JobOptions
    job_id: str  # as a shell in the job spells it
    private: str | None  # None if the job starts in a folder with copies of its files
    directory: str
    env: Mapping[str, str]
    #: Logs that the script opens itself, by file descriptor.
    redirects: Mapping[int, str]
    #: Lines of shell that run the workers.
    run: Sequence[str]

    def text(self) -> str:
        enter = f"cd -- {quote(self.directory)}"
        lines = [
            "#!/bin/bash",
            f'export DRMAA_JOB_ID="{self.job_id}" DRMAA_JOB_START=$(date +%s)',
            f"drmaa_private={quote(self.private) if self.private else '$PWD'}",
            *(f"exec {fd}>>{_with_id(path)} || exit" for fd, path in self.redirects.items()),
            'echo "Job $DRMAA_JOB_ID started on $HOSTNAME" >&2',
            'export PATH TMPDIR="${TMPDIR:-/tmp}"',
            "# Under a limit on address space, each thread would otherwise reserve much of it.",
            '[ "$(ulimit -v)" = unlimited ] || { ulimit -Ss 8192; export MALLOC_ARENA_MAX=2; }',
            *(f"export {name}={quote(value)}" for name, value in self.env.items()),
            f"{enter} || exit" if self.private else f"{enter} 2>/dev/null",
            *_prologue(self.options.job_script_prologue),
            f"drmaa_scratch={_expanding(self.options.local_directory)}",
            'mkdir -p -- "$drmaa_scratch" || exit',
            'drmaa_scratch=$(mktemp -d -- "$drmaa_scratch/dask-XXXXXX") || exit',
            """trap 'rm -rf -- "$drmaa_scratch"' EXIT""",
            *self.run,
            "drmaa_status=$?",
            *self.options.job_script_epilogue,
            'exit "$drmaa_status"',
        ]
        return "\n".join(lines) + "\n"


def our_workers(
    job: JobOptions, address: str, memory: int | None, settings: str, extra: Sequence[str]
) -> list[str]:
    """Everything comes by arguments and standard input, which pass through any wrapper."""
    flags = {
        "--nworkers": job.processes,
        "--nthreads": job.threads,
        "--memory-limit": memory and memory // job.processes,
        "--resources": ",".join(f"{name}={amount!r}" for name, amount in job.resources.items()),
        "--interface": job.interface,
        "--death-timeout": f"{job.death_timeout:g}",
        "--dashboard-address": "127.0.0.1:0",
    }
    arguments = [f"{flag}={value}" for flag, value in flags.items() if value]
    arguments += ["--no-dashboard", "--nanny" if job.nanny else "--no-nanny", *extra]
    every_gpu = ",".join(map(str, range(job.gpus))) if job.processes > 1 else ""
    gpus = f'"${{CUDA_VISIBLE_DEVICES:-{every_gpu}}}"' if job.gpus else "''"
    return [
        f'{shlex.join(job.python)} -m dask_drmaa.worker "$DRMAA_JOB_ID" "$DRMAA_JOB_START" \\',
        f'    {gpus} {quote(address)} --local-directory="$drmaa_scratch" \\',
        f'    {shlex.join(arguments)} < "$drmaa_private/{settings}"',
    ]


def their_script(program: str, address: str, settings: str, extra: Sequence[str]) -> list[str]:
    """``program`` is already shell. Dask's own commands find the credentials in ``settings``."""
    return [
        f'export DASK_CONFIG="$drmaa_private/{settings}" PATH="$PATH:$drmaa_private"',
        'export DASK_TEMPORARY_DIRECTORY="$drmaa_scratch"',
        f"{program} {shlex.join([address, *extra])}",
    ]


def stand_in(python: Sequence[str], module: str) -> bytes:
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
