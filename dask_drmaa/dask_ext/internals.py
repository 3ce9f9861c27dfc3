"""What we need of the installed Dask: certain members, and the same version on the nodes.

``MEMBERS`` and ``ATTRIBUTES`` name all that we override, or use although it is private. Dask may
rename any of those in any release. They are checked when a cluster or a job starts, so that a
missing one is a clear error then, and not a failed hand-over hours later. A test compares the lists
with the source of this package.
"""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from operator import attrgetter
from typing import Any, TypeVar

import distributed
from distributed.versions import get_versions

from .. import __version__

_T = TypeVar("_T")

#: The oldest and the newest release of distributed that the tests have passed with.
OLDEST, NEWEST = "2024.12.1", "2026.11.0"

#: Methods, functions and classes, by where they are below ``distributed``.
MEMBERS = {
    "Scheduler": """
        _TRANSITIONS_TABLE _add_to_memory _clear_task_state _client_releases_keys _reschedule
        _task_to_msg _transition_queued_processing _transition_released_waiting
        _transition_waiting_processing add_plugin add_replica broadcast
        bulk_schedule_unrunnable_after_adding_worker check_idle_saturated check_worker_ttl
        client_desires_keys client_releases_keys decide_worker_non_rootish
        decide_worker_rootish_queuing_disabled gather get_ncores_running get_who_has
        handle_request_refresh_who_has handle_task_erred handle_worker identity is_rootish
        register_scheduler_plugin remove_client remove_replica remove_worker report restart scatter
        send_all stimulus_queue_slots_maybe_opened stimulus_retry subscribe_worker_status
        update_data update_graph valid_workers worker_objective worker_send
    """,
    "Worker": "execute gather_dep handle_stream plugin_add start_http_server",
    "Nanny": "_on_worker_exit _on_worker_exit_sync close_gracefully instantiate kill log_event",
    "Client": """
        _close _ensure_connected _gather _get_dataset _handle_cancelled_keys _handle_event
        _instances _publish_dataset _reconnect _scatter _send_to_scheduler _send_to_scheduler_safe
        _shutdown _update_scheduler_info _wait_for_workers dashboard_link ncores
    """,
    "comm.tcp.TLS": "_read_extra",
    "comm.tcp.TLSBackend": "_connector_class _listener_class",
    "comm.tcp.TLSListener": "_prepare_stream",
    "comm.tcp": "MAX_BUFFER_SIZE",
    "core.AsyncTaskGroup": "call_later",
    "dask._task_spec": "Alias DataNode Task TaskRef",
    "deploy.Cluster": "_close _repr_html_ _start _update_worker_status _wait_for_workers _widget",
    "scheduler": "WorkerStatusPlugin",
    "scheduler.WorkerState": "_memory_unmanaged_old",
    "shuffle._core": "barrier_key id_from_key",
    "shuffle.ShuffleSchedulerPlugin": "_restart_recommendations get_or_create remove_worker",
    "utils": "_forkserver_preload_set",
    "worker_state_machine": """
        ExecuteFailureEvent ExecuteSuccessEvent GatherDepFailureEvent GatherDepSuccessEvent
        RescheduleEvent
    """,
    "worker_state_machine.WorkerState": "_next_ready_task",
}
#: Attributes that exist only once an object has been made, by its class.
ATTRIBUTES = {
    "Scheduler": "_broker._topics _ongoing_background_tasks _replica_lock _starting_nannies",
    "Worker": "_dashboard_address",
    "Client": "_event_handlers _scheduler_identity _stream_handlers _timeout",
    "threadpoolexecutor.ThreadPoolExecutor": "_max_workers",
    "deploy.Cluster": "_loop_runner _sync_cluster_info_task",
}


def check(instance: object = None) -> None:
    """Raise ``ImportError`` if Dask lacks a listed member, or ``instance`` a listed attribute."""
    missing = [
        f"{owner}.{name}"
        for owner, names in MEMBERS.items()
        for name in names.split()
        if not _has(distributed, f"{owner}.{name}")
    ]
    for owner, names in ATTRIBUTES.items():
        if isinstance(instance, attrgetter(owner)(distributed)):
            missing += [f"{owner}.{name}" for name in names.split() if not _has(instance, name)]
    if missing:
        raise _incompatible(f"lacks {', '.join(missing)}, which dask_drmaa {__version__} needs")


@contextlib.contextmanager
def checking_imports() -> Iterator[None]:
    """Check the listed members, and explain a failure to import any other name from Dask."""
    check()
    try:
        yield
    except ImportError as error:
        if not str(error.name).startswith(("dask.", "distributed")):
            raise
        raise _incompatible(f"does not work with dask_drmaa {__version__} ({error})") from None


def _incompatible(what: str) -> ImportError:
    return ImportError(
        f"distributed {distributed.__version__} {what}. The versions that work are {OLDEST} to "
        f"{NEWEST}. Upgrade dask_drmaa, or run: pip install 'distributed>={OLDEST},<={NEWEST}'"
    )


def _has(owner: object, path: str) -> bool:
    with contextlib.suppress(AttributeError):
        attrgetter(path)(owner)
        return True
    return False


#: These must match in the driver and on the nodes, or they cannot read each other's messages.
_PACKAGES = ("python", "dask", "distributed")


@functools.cache
def installed_versions() -> dict[str, str]:
    """Return this process's versions."""
    return _relevant(get_versions()["packages"])


def version_mismatch(node: Mapping[str, Any], driver: Mapping[str, Any]) -> str:
    """Return advice on the versions that differ, or an empty string if none does."""
    node, driver = _relevant(node), _relevant(driver)
    names = [name for name in _PACKAGES if node[name] != driver[name]]
    if not names:
        return ""
    there, here = (", ".join(f"{name} {side[name]}" for name in names) for side in (node, driver))
    return (
        f"The node has {there}, and the driver {here}. Install the same versions, or name "
        "another Python in python=."
    )


def _relevant(packages: Mapping[str, Any]) -> dict[str, str]:
    """Select from Dask's list of versions. Python's patch level does not matter."""
    found = {name: str(packages.get(name)) for name in _PACKAGES}
    return {**found, "python": ".".join(found["python"].split(".")[:2])}


@functools.cache
def combine(ours: type[_T], users_class: type) -> type[_T]:
    """Return a class with the overrides of both. Ours run first, and call the user's."""
    if issubclass(ours, users_class):
        return ours
    return type(users_class.__name__, (ours, users_class), {"__module__": users_class.__module__})
