"""Run a batch system's commands."""

import contextlib
import math
import os
import pwd
import re
import subprocess
import time
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from ..errors import UnreachableError

Output = subprocess.CompletedProcess[str]
#: When a command that this thread runs is killed, on the monotonic clock.
deadline: ContextVar[float] = ContextVar("deadline", default=math.inf)


class CommandTimeoutError(Exception):
    """A command was killed at the ``deadline``. What it had printed so far is no answer."""


@contextlib.contextmanager
def within(seconds: float) -> Iterator[None]:
    """Kill commands after so many seconds, or half of the time left, to leave time for others.

    That raises ``UnreachableError``.
    """
    now = time.monotonic()
    earlier = deadline.set(now + min(seconds, (deadline.get() - now) / 2))
    try:
        yield
    except CommandTimeoutError as error:
        raise UnreachableError(str(error)) from None
    finally:
        deadline.reset(earlier)


def user() -> str:
    """Return the name of the user whose jobs these are."""
    return pwd.getpwuid(os.getuid()).pw_name


def run(*command: str, stdin: Path = Path(os.devnull), until: str = "(?!)", **env: str) -> Output:
    """Run a command, with the further variables ``env``.

    If its stderr comes to match ``until``, the command is killed and counts as failed. That is for
    a command that has been refused, and would otherwise keep retrying.
    """
    with stdin.open("rb") as file:
        try:
            process = subprocess.Popen(
                command,
                stdin=file,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env={**os.environ, **env},
                encoding="utf-8",
                errors="surrogateescape",
            )
        except FileNotFoundError:
            raise UnreachableError(f"There is no {command[0]} on the PATH.") from None
        except OSError as error:
            raise UnreachableError(f"Could not run {command[0]}: {error}") from None
    is_killed = False
    while True:
        try:
            stdout, stderr = process.communicate(timeout=0.25)
            return Output(command, 1 if is_killed else process.returncode, stdout, stderr)
        except subprocess.TimeoutExpired as so_far:
            words = os.fsdecode(so_far.stderr or b"").strip()
        is_late = time.monotonic() > deadline.get()
        if is_killed := is_killed or is_late or bool(re.search(until, words)):
            _kill_with_children(process.pid)
        if is_late:
            last_line = words.rpartition("\n")[2][:500]
            raise CommandTimeoutError(f"{command[0]} {f'said: {last_line}' if words else 'hangs.'}")


def _kill_with_children(pid: int) -> None:
    """Kill a command and its children, since it may be a site's wrapper around the real one."""
    import psutil  # imported late, to keep the keeper small

    with contextlib.suppress(psutil.Error):
        for process in [*psutil.Process(pid).children(recursive=True), psutil.Process(pid)]:
            process.kill()


def check_output(*command: str, **env: Any) -> str:
    """Return a command's output, or raise ``UnreachableError`` if the command fails."""
    output = run(*command, **env)
    if output.returncode:
        raise command_error(output)
    return output.stdout


def ask_with_path(directory: str, script: str) -> str:
    """Like ``check_output``, for a line of bash, with a directory that a job's PATH may lack."""
    return check_output("/bin/bash", "-c", f"PATH={directory}:$PATH; {script}")


def visible_gpus() -> int:
    """Count this process's GPUs, for batch systems that do not say what each node was granted."""
    return len(re.findall(r"[^,]+", os.environ.get("CUDA_VISIBLE_DEVICES", "")))


def command_error(output: Output) -> UnreachableError:
    """Return the error for a command that failed."""
    words = " ".join((output.stderr or output.stdout).split())[:500]
    return UnreachableError(f"{output.args[0]} failed: {words or f'status {output.returncode}'}")
