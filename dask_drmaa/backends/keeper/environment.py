"""The environment of a child process that loads libdrmaa and submits jobs."""

import os
from collections.abc import Mapping

from ..registry import in_a_job

# Debian's libdrmaa needs jemalloc, which needs more thread-local storage than Python leaves over.
_TUNABLES = "glibc.rtld.optional_static_tls=16384"
_SLURM_SETTINGS = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")


def child_environment(environ: Mapping[str, str], in_our_job: bool = False) -> dict[str, str]:
    """``in_our_job`` is for steps. Slurm's variables would shape those like our own step."""
    result = dict(environ)
    if in_a_job(environ):
        # We are in a job ourselves. What describes it is wrong for the jobs that we submit.
        for name in environ:
            of_slurm = name.startswith(("SLURM_", "SLURMD_")) and name not in _SLURM_SETTINGS
            if of_slurm or (name in ("TMPDIR", "CUDA_VISIBLE_DEVICES") and not in_our_job):
                del result[name]
    result["GLIBC_TUNABLES"] = ":".join(filter(None, [_TUNABLES, environ.get("GLIBC_TUNABLES")]))
    # LSF's library would otherwise retry a refused submission for ever.
    if "LSF_ENVDIR" in environ:
        result.setdefault("LSB_NTRIES", "1")
    return result


def restore_environment() -> str:
    """In the child: remove our entry from GLIBC_TUNABLES, or Slurm's jobs would inherit it."""
    tunables = os.environ.pop("GLIBC_TUNABLES", "")
    if user_tunables := tunables.partition(":")[2]:
        os.environ["GLIBC_TUNABLES"] = user_tunables
    return tunables
