"""Keywords as text that a record can hold, and how those of two calls differ."""

import pprint
import re
import sys
from collections.abc import Mapping
from typing import Any

from ..config.options import CHECKS, ClusterOptions, JobOptions
from .record import Record


def as_text(values: Mapping[str, Any]) -> dict[str, str]:
    """Dicts are sorted, and objects lose their addresses."""
    if isinstance(of_job := values.get("scheduler_job"), Mapping):
        own = {f"scheduler_job[{name!r}]": value for name, value in of_job.items()}
        values = {**values, "scheduler_job": True, **own}
    texts = {name: pprint.pformat(value, width=sys.maxsize) for name, value in values.items()}
    return {name: re.sub(r" at 0x\w+>", ">", text) for name, text in texts.items()}


def settings(options: ClusterOptions, job: JobOptions) -> dict[str, str]:
    """Those that are not as usual, since the usual ``python`` differs between processes."""
    usual = {**vars(ClusterOptions()), **vars(JobOptions())}
    values = {**vars(options), **vars(job)}
    if of_job := options.scheduler_job:
        checked = vars(JobOptions().changed(of_job))
        values["scheduler_job"] = {name: checked[name] for name in of_job}
    return as_text({name: values[name] for name in CHECKS if values[name] != usual[name]})


def between(old: Record, new: Record) -> str:
    """A line for each setting, spelt as it was given. An environment may hold passwords."""
    lines = []
    for name in sorted(old.settings.keys() | new.settings.keys()):
        if old.settings.get(name) != new.settings.get(name):
            was, now = ({**it.settings, **it.keywords}.get(name, "not set") for it in (old, new))
            is_secret = re.search(r"\benv\b", name) or "jobEnvironment" in was + now
            lines.append(f"{name} differs" if is_secret else f"{name}: {was}, and here {now}")
    return "\n".join(f"    {line}" for line in lines)
