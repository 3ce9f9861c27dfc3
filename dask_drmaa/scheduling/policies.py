"""Tell an adaptive policy from a person.

Dask's Adaptive calls the same ``scale`` and ``scale_down`` as people do. But its choice must not
end adaptation or a pause, nor lose data. So its calls are marked through a context variable, which
its timer passes on to every later round.
"""

import contextvars
from typing import Any

from distributed.core import rpc
from distributed.deploy import Cluster

_in_policy = contextvars.ContextVar("in_policy", default=False)


def start_as_policy(adaptive_class: type, /, *arguments: Any, **keywords: Any) -> Any:
    """For ``cluster.adapt()``: an Adaptive starts its timer in the context that makes it."""
    context = contextvars.copy_context()
    context.run(_in_policy.set, True)
    return context.run(adaptive_class, *arguments, **keywords)


def called_by_policy(cluster: Cluster, has_adaptive: bool) -> bool:
    """While an ``adapt()`` is in force, we assume that no Adaptive was also made by hand."""
    # People call a synchronous cluster from their own threads, and timers from its event loop.
    on_its_own_loop = cluster.asynchronous and not getattr(cluster, "_asynchronous", False)
    return _in_policy.get() or (on_its_own_loop and not has_adaptive)


class SchedulerComm(rpc):
    """An Adaptive that was made by hand makes one of these calls before it scales."""

    async def adaptive_target(self, **keywords: Any) -> Any:
        _in_policy.set(True)
        return await self.__getattr__("adaptive_target")(**keywords)

    async def retire_workers(self, **keywords: Any) -> Any:
        _in_policy.set(True)
        return await self.__getattr__("retire_workers")(**keywords)
