"""Let several cluster objects follow one scheduler's workers. Dask's tells only the latest."""

from typing import Any

from distributed import Scheduler
from distributed.comm import Comm
from distributed.scheduler import WorkerStatusPlugin


def allow_several(scheduler: Scheduler) -> None:
    def subscribe(comm: Comm) -> Any:
        for name, plugin in list(scheduler.plugins.items()):
            if isinstance(plugin, WorkerStatusPlugin) and plugin.bcomm.closed():
                del scheduler.plugins[name]
                plugin.bcomm.abort()
        identity = scheduler.subscribe_worker_status(comm)
        added: Any = scheduler.plugins.pop(WorkerStatusPlugin.name)
        added.name = f"{WorkerStatusPlugin.name}-{id(comm)}"
        scheduler.plugins[added.name] = added
        return identity

    scheduler.handlers["subscribe_worker_status"] = subscribe
