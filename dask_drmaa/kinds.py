"""A kind of job: the cluster's job options and template, with some overridden."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from . import checks, template
from .options import JOB_CHECKS, JobOptions

#: The Dask resources that a task asks for.
Needs = tuple[tuple[str, float], ...]


@dataclass(frozen=True, eq=False)
class Kind:
    pool: str
    options: JobOptions
    #: Laid over the cluster's template as it stands at each submission.
    attributes: Mapping[str, Any] = field(default_factory=dict)

    def changed(self, overrides: Mapping[str, Any], pool: str | None = None) -> Kind:
        """``overrides`` are job keywords or template attributes."""
        overrides = dict(overrides)
        overrides.update(checks.mapping(overrides.pop("template", {})))
        checks.apply(JOB_CHECKS | template.CHECKS, overrides)
        keywords = {name: overrides.pop(name) for name in JOB_CHECKS if name in overrides}
        attributes = template.checked({"jobName": keywords.get("job_name"), **overrides})
        return Kind(
            pool or self.pool,
            self.options.changed(keywords),
            template.combined(self.attributes, attributes),
        )

    @property
    def special(self) -> bool:
        """Whether its jobs are too precious for tasks that could run anywhere."""
        return bool(self.options.gpus or self.options.worker_resources)

    def slots(self, needs: Needs) -> int:
        """How many tasks with these needs one job runs at a time."""
        offered = self.options.worker_resources
        if any(name not in offered for name, _ in needs):
            return 0
        fits = [math.floor(offered[name] / amount) for name, amount in needs if amount > 0]
        return self.options.processes * min([self.options.threads, *fits])
