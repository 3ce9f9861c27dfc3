"""Read what a job has written to its log."""

import os
import re
import textwrap

from .. import causes

#: What a shell says that has not read the profile in which these commands are defined.
_NO_PROFILE = r"\b(module|ml|conda|mamba|micromamba|spack): command not found|conda init"


def tail(path: str, lines: int, size: int = 2**16) -> str | None:
    """The end of a log, or None if it cannot be read."""
    try:
        with open(path, "rb") as log:
            log.seek(max(0, os.fstat(log.fileno()).st_size - size))
            return "\n".join(log.read(size).decode(errors="replace").splitlines()[-lines:])
    except OSError:
        return None


def excerpt(path: str) -> str:
    """The end of a log as part of a message. Blank if there is nothing to show."""
    text = tail(path, 15)
    return f"End of {path}:\n{textwrap.indent(text, '    ')}" if text else ""


def exit_status(path: str, job_id: str) -> int | None:
    ending = re.escape(f"Job {job_id} {causes.LOG_ENDING}")
    match = re.search(rf"{ending}(\d+)", tail(path, 50) or "")
    return int(match[1]) if match else None


def cause(path: str, login_shell: bool) -> str:
    """Why the job has failed, if it has said so."""
    log = tail(path, 50) or ""
    _, mark, rest = f"\n{log}".rpartition(f"\n{causes.LOG_PREFIX}")
    said = rest.partition("\n")[0][:1000] if mark else ""
    if re.search(_NO_PROFILE, log) and not login_shell:
        advice = "Commands such as module and conda come from a profile: pass login_shell=True."
        return f"{said.rstrip('.')}. {advice}" if said else advice
    return said
