"""The spellings of dask-drmaa 0.2 and dask-jobqueue, turned into ours. No other file knows them."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

from distributed.deploy import Cluster

from .. import checks, units

_RENAMED = {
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
_LACKING = {
    "shebang": "the job script is bash; use job_script_prologue= for what a login shell would do",
    "config_name": "defaults come from the drmaa: section of Dask's configuration",
    "shared_temp_directory": "use log_directory=, where the credentials are kept too",
    "worker_command": "use script=, or --worker-class in worker_extra_args=",
    "scheduler_cls": "use scheduler_options=",
    "job_cls": "use backend=",
    "submit_command": "put a wrapper of that name on the PATH",
    "cancel_command": "put a wrapper of that name on the PATH",
    "submit_command_extra": "use job_extra_directives=",
    "cancel_command_extra": "put a wrapper for the cancel command on the PATH",
    "disk": "use job_extra_directives={'request_disk': ...}",
    "ncpus": "use cores=",
    "mem": "use memory=",
    "lsf_units": "memory is requested with its unit, so leave it out",
    "use_stdin": "jobs go through libdrmaa, so leave it out",
}


def advice(name: str) -> str | None:
    """What to use in the place of another library's keyword."""
    if name in _OF_SCHEDULER:
        return f"use {_OF_SCHEDULER[name]} in scheduler_options="
    return f"use {_RENAMED[name]}=" if name in _RENAMED else _LACKING.get(name)


def job_keywords(given: Mapping[str, Any]) -> dict[str, Any]:
    keywords = dict(given)
    for name in keywords.keys() & _LACKING.keys():
        raise TypeError(f"There is no keyword {name!r} here: {_LACKING[name]}.")
    for old, new in _RENAMED.items():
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
