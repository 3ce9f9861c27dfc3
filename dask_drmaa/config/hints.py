"""The spellings of dask-drmaa 0.2, dask-jobqueue and sbatch, as ``DRMAACluster`` takes them."""

import re
from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any

import dask.config
from distributed.deploy import Cluster

from ..backends import registry
from ..utils import checks, units

RENAMED = {
    "preexec_commands": "job_script_prologue",
    "env_extra": "job_script_prologue",
    "job_extra": "job_extra_directives",
    "extra": "worker_extra_args",
    "header_skip": "job_directives_skip",
}
_OF_SCHEDULER = {
    "ip": "host",
    "hostname": "contact_address",
    "scheduler_port": "port",
    "dashboard_address": "dashboard_address",
    "protocol": "protocol",
}
OF_SBATCH, NATIVE = registry.foreign_options()
_SYSTEMS = ("slurm", "pbs", "sge", "gridengine", "lsf", "htcondor", "moab", "oar", "local",
            "jobqueue")  # fmt: skip
_ITS_CLUSTERS = "or the clusters of dask_drmaa.jobqueue"
LACKING = {
    **{name: f"use {ours}=" for name, ours in OF_SBATCH.items()},
    **{name: f'use job_extra_directives=["{option}"]' for name, option in NATIVE.items()},
    **dict.fromkeys(_SYSTEMS, "remove that level, and give its keys directly"),
    "array": "use scale(jobs=)",
    "select": 'use cores= and memory=, or resource_spec="select=..."',
    "job_time": "use walltime=",
    "host": "use host in scheduler_options=",
    "shebang": "the job script is bash; use login_shell=True for bash -l",
    "config_name": f"use the drmaa: section of Dask's configuration, {_ITS_CLUSTERS}",
    "shared_temp_directory": "use log_directory=, where the credentials are kept too",
    "worker_command": "use script=, or --worker-class in worker_extra_args=",
    "scheduler_cls": f"use scheduler_options=, {_ITS_CLUSTERS}",
    "job_cls": "use backend=",
    "submit_command": "put a wrapper of that name on the PATH",
    "cancel_command": "put a wrapper of that name on the PATH",
    "submit_command_extra": "use job_extra_directives=",
    "cancel_command_extra": "put a wrapper for the cancel command on the PATH",
    "disk": "use job_extra_directives={'request_disk': ...}",
    "ncpus": "use cores=",
    "lsf_units": "the site's unit is found, so leave it out",
    "use_stdin": "no script is given to bsub, so leave it out",
}
#: Keys under ``jobqueue:`` that say what a job is, and what dask-jobqueue's own file has there.
_OF_A_JOB = {"cores", "memory", "processes", "queue", "account", "project", "walltime", "python",
             "interface", "resource_spec", "job_cpu", "job_mem", "job_extra_directives",
             "job_script_prologue", "worker_extra_args", "local_directory"}  # fmt: skip
_UNCHANGED = ("00:30:00", "00:30")


def advice(name: str) -> str | None:
    """What to use instead of another library's keyword."""
    if name in _OF_SCHEDULER:
        return f"use {_OF_SCHEDULER[name]} in scheduler_options="
    return f"use {RENAMED[name]}=" if name in RENAMED else LACKING.get(name)


def job_keywords(given: Mapping[str, Any]) -> dict[str, Any]:
    keywords = dict(given)
    for old, new in RENAMED.items():
        if value := keywords.pop(old, None):
            if keywords.get(new):
                raise TypeError(f"{old!r} is another name for {new!r}. Give only one of them.")
            keywords[new] = value
    return keywords


def cluster_keywords(given: Mapping[str, Any]) -> dict[str, Any]:
    keywords = job_keywords(given)
    keywords.pop("cleanup_interval", None)  # ended jobs are noticed as they end
    if not keywords.pop("copy_script", True) and keywords.get("script"):
        script = checks.one("script", keywords.pop("script"), checks.existing_file)
        keywords["template"] = {"remoteCommand": script, **(keywords.get("template") or {})}

    of_scheduler = {new: keywords.pop(old, None) for old, new in _OF_SCHEDULER.items()}
    if "diagnostics_port" in keywords:
        port = keywords.pop("diagnostics_port")
        of_scheduler["dashboard"] = port is not None
        of_scheduler["dashboard_address"] = f"127.0.0.1:{port or 0}"
    if of_scheduler := {k: v for k, v in of_scheduler.items() if v is not None and v != ""}:
        keywords["scheduler_options"] = {
            **of_scheduler,
            **(keywords.get("scheduler_options") or {}),
        }
    if str(of_scheduler.get("protocol")).startswith("tcp") and keywords.get("security") is None:
        keywords["security"] = False
    return keywords


def warnings(keywords: Mapping[str, Any]) -> Iterator[str]:
    """Warnings of what dask-jobqueue's users would expect of these keywords, and do not get."""
    if variable := re.search(r"\$\{?[A-Za-z_]\w*\}?", str(keywords.get("log_directory"))):
        yield (
            f"log_directory= is taken as it is, so a directory is named {variable[0]}. To have the "
            "variable's value, pass the path through os.path.expandvars()."
        )
    sections = dask.config.get("jobqueue", None)
    unread = [
        f"jobqueue.{system}.{key}"
        for system, section in (sections.items() if isinstance(sections, Mapping) else ())
        for key, value in (section.items() if isinstance(section, Mapping) else ())
        if RENAMED.get(name := str(key).replace("-", "_"), name) in _OF_A_JOB - keywords.keys()
        if value and value not in _UNCHANGED
    ]
    if unread:
        yield (
            f"DRMAACluster ignores dask-jobqueue's configuration ({', '.join(unread[:5])}). Use a "
            "cluster of dask_drmaa.jobqueue, such as SLURMCluster, or copy the keys under drmaa:."
        )


def sge_overrides(
    positional: tuple[Any, ...], given: Mapping[str, Any], processes: int
) -> dict[str, Any]:
    """``SGECluster.start_workers(n, nativeSpecification, cpus, memory, memory_fraction)``.

    ``processes`` is what a job has unless ``given`` says otherwise.
    """
    names = ("nativeSpecification", "cpus", "memory", "memory_fraction")
    if len(positional) > len(names):
        raise TypeError(f"After n, start_workers() takes at most {', '.join(names)} by position.")
    keywords = {**dict(zip(names, positional, strict=False)), **given}
    keywords.update(checks.mapping(keywords.pop("template", {})))
    # In 0.2, memory was always a number and was always split.
    splits = "memory_fraction" in keywords or isinstance(keywords.get("memory"), Real)
    fraction = keywords.pop("memory_fraction", 0.5)
    if "cpus" in keywords:
        keywords["cores"] = keywords.pop("cpus")
    if not isinstance(fraction, Real) or not 0 <= float(fraction) < 1:
        raise ValueError(f"Bad memory_fraction={fraction!r}: give a number from 0 to below 1.")
    if keywords.get("memory") is None:
        keywords.pop("memory", None)
    elif splits:
        memory = checks.one("memory", keywords["memory"], units.size)
        memory /= (
            checks.one("processes", keywords.get("processes", processes), checks.positive) or 1
        )
        keywords["resources"] = {**keywords.get("resources", {}), "memory": memory * fraction}
        limit = f"--memory-limit={int(memory * (1 - float(fraction)))}"
        keywords["args"] = [limit, *checks.words(keywords.get("args") or ())]
    return keywords


def adaptive_arguments(
    first: Any, others: tuple[Any, ...], given: Mapping[str, Any], by_hand: bool
) -> tuple[Any, dict[str, Any]]:
    """0.2 took a cluster and its scheduler in either order, and counted its interval in ms.

    Its programs made their Adaptive by hand, not with ``adapt()``.
    """
    unused = ("scheduler", "startup_cost", "scale_factor", "worker_key")
    keywords = {name: value for name, value in given.items() if name not in unused}
    if by_hand and isinstance(keywords.get("interval"), int) and keywords["interval"] >= 100:
        keywords["interval"] /= 1000
    clusters = [each for each in (first, *others) if isinstance(each, Cluster)]
    if not clusters or len(others) > 1:
        raise TypeError("Adaptive takes a DRMAACluster, and then keywords.")
    return clusters[0], keywords
