"""What to tell a user who writes a keyword of sbatch, dask-jobqueue or dask-drmaa 0.2."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import dask.config

from ..backends import registry

#: dask-jobqueue's deprecated keywords, each with its successor. Only ``jobqueue/`` accepts them.
DEPRECATED = {
    "env_extra": "job_script_prologue",
    "job_extra": "job_extra_directives",
    "extra": "worker_extra_args",
    "header_skip": "job_directives_skip",
}
#: dask-jobqueue's configuration has these levels, which users copy under ``drmaa:``.
_SECTIONS = ("slurm", "pbs", "sge", "gridengine", "lsf", "htcondor", "moab", "oar", "local",
             "jobqueue")  # fmt: skip
_OR_JOBQUEUE = "or the clusters of dask_drmaa.jobqueue"
_ADVICE = {
    **dict.fromkeys(_SECTIONS, "remove that level, and give its keys directly"),
    # Batch systems
    "array": "use scale(jobs=)",
    "select": 'use cores= and memory=, or resource_spec="select=..."',
    "job_time": "use walltime=",
    # Dask's scheduler. The last three are keywords of a cluster, but not of its configuration.
    "host": "use host in scheduler_options=",
    "scheduler_port": "use port in scheduler_options=",
    "dashboard_address": "use dashboard_address in scheduler_options=",
    "protocol": "use protocol in scheduler_options=",
    # dask-jobqueue
    **{old: f"use {new}=" for old, new in DEPRECATED.items()},
    "shebang": "the job script is bash; use login_shell=True for bash -l",
    "config_name": f"use the drmaa: section of Dask's configuration, {_OR_JOBQUEUE}",
    "shared_temp_directory": "use log_directory=, where the credentials are kept too",
    "worker_command": "use script=, or --worker-class in worker_extra_args=",
    "scheduler_cls": f"use scheduler_options=, {_OR_JOBQUEUE}",
    "job_cls": "use backend=",
    "submit_command": "use job_cls.submit_command, or template={'submitCommand': ...}",
    "cancel_command": "use job_cls.cancel_command, or template={'cancelCommand': ...}",
    "submit_command_extra": "use job_extra_directives=",
    "cancel_command_extra": "use template={'cancelCommand': ...}",
    "disk": "use job_extra_directives={'request_disk': ...}",
    "ncpus": "use cores=",
    "lsf_units": "the site's unit is found, so leave it out",
    "use_stdin": "no script is given to bsub, so leave it out",
    # dask-drmaa 0.2
    "cleanup_interval": "jobs are noticed as they end, so leave it out",
    "copy_script": (
        'script= is always copied; to run a script in place, use template={"remoteCommand": path}'
    ),
    "preexec_commands": "use job_script_prologue=",
    "ip": "use host in scheduler_options=",
    "hostname": "use contact_address in scheduler_options=",
    "diagnostics_port": 'use dashboard_address="127.0.0.1:PORT", or for no dashboard '
    'scheduler_options={"dashboard": False}',
    "cpus": "use cores=",
    "memory_fraction": (
        'use resources={"memory": bytes} for the tasks\' share, and --memory-limit in '
        "worker_extra_args= for the rest"
    ),
}
#: For the keywords of ``Adaptive`` and ``adapt()``.
ADAPTIVE_ADVICE = {
    "scheduler": "the cluster's own scheduler is used, so leave it out",
    "startup_cost": "the wait in the queue is measured, so leave it out",
    "scale_factor": "growth follows the waiting tasks, so leave it out, or limit it with maximum=",
    "worker_key": "the workers of a job always leave together, so leave it out",
}
#: The keys under ``jobqueue:`` that describe a job.
_JOB_KEYS = {"cores", "memory", "processes", "queue", "account", "project", "walltime", "python",
             "interface", "resource_spec", "job_cpu", "job_mem", "job_extra_directives",
             "job_script_prologue", "worker_extra_args", "local_directory"}  # fmt: skip
#: Importing dask-jobqueue puts these into the configuration, so they are not the user's choice.
_DEFAULT_WALLTIMES = ("00:30:00", "00:30")


def advice() -> dict[str, str]:
    """Return what to write instead of each keyword that users know from elsewhere."""
    with_keyword, without_keyword = registry.foreign_options()
    return {
        **{name: f"use {keyword}=" for name, keyword in with_keyword.items()},
        **{name: f'use job_extra_directives=["{flag}"]' for name, flag in without_keyword.items()},
        **_ADVICE,
    }


def warnings(keywords: Mapping[str, Any]) -> Iterator[str]:
    """Yield a warning for each setting that probably does not do what the user expects."""
    for keyword in ("log_directory", "store_directory"):
        if variable := re.search(r"\$\{?[A-Za-z_]\w*\}?", str(keywords.get(keyword))):
            yield (
                f"{keyword}= does not expand variables, so a directory named {variable[0]} is "
                "created. To use the variable's value, call os.path.expandvars() on the path."
            )
    sections = dask.config.get("jobqueue", None)
    unread = [
        f"jobqueue.{system}.{key}"
        for system, section in (sections.items() if isinstance(sections, Mapping) else ())
        for key, value in (section.items() if isinstance(section, Mapping) else ())
        if DEPRECATED.get(name := str(key).replace("-", "_"), name) in _JOB_KEYS - keywords.keys()
        if value and value not in _DEFAULT_WALLTIMES
    ]
    if unread:
        yield (
            f"DRMAACluster ignores dask-jobqueue's configuration ({', '.join(unread[:5])}). Use a "
            "cluster of dask_drmaa.jobqueue, such as SLURMCluster, or copy the keys under drmaa:."
        )
    dashboard = (keywords.get("scheduler_options") or {}).get("dashboard_address")
    if port := re.fullmatch(r":?(\d+)", str(dashboard)):
        yield (
            f"With dashboard_address={dashboard!r}, anyone on another host can read the dashboard. "
            f'Give "127.0.0.1:{port[1]}" to keep it private, or "0.0.0.0:{port[1]}" if you mean it.'
        )
