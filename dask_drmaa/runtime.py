"""All that runs for a cluster, brought up and taken down in the right order."""

from __future__ import annotations

import contextlib
import logging
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

from distributed import Scheduler

from . import connection, credentials, network, openssl
from .dialects import DIALECTS
from .drafts import Drafter
from .errands import Errands
from .fleet import Fleet
from .folders import Folders
from .jobs import split_id
from .kinds import Kind
from .notices import Hush, Notices
from .options import ClusterOptions
from .pool import Pool
from .reconcile import Reconciler
from .sessions import wire
from .sessions.choose import open_session
from .sessions.link import Link
from .watch import Watch

_KEEPER_EXIT_SECONDS = 10


class Runtime:
    """Making one starts nothing. ``stop`` undoes as much of ``start`` as was done."""

    scheduler: Scheduler
    addresses: network.Addresses
    drafter: Drafter
    watch: Watch

    def __init__(self, options: ClusterOptions, fleet: Fleet, notices: Notices) -> None:
        self._options, self._fleet, self._notices = options, fleet, notices
        self.folders = Folders(options.log_directory, options.name)
        self.security = credentials.resolve(options.security)
        network.check(options.scheduler_options, self.security)
        self.reconciler: Reconciler | None = None
        self._connection_file = Path(options.connection_file) if options.connection_file else None
        if self._connection_file:
            connection.check_free(self._connection_file)
        secrets = filter(None, (self.folders.private, self._connection_file))
        self._orders = wire.Orders(options.backend, options.dialect, tuple(secrets))
        self.link = Link(self._current_orders, options.batch_timeout)
        self._undo = contextlib.AsyncExitStack()

    async def start(
        self, kind: Kind, template: Callable[[], dict[str, Any]], adapts: Callable[[Pool], bool]
    ) -> None:
        self._undo.push_async_callback(self._dismiss_keeper)
        openssl.isolate_errors()
        self.folders.create()
        self.site = await open_session(self.link, self._orders)
        if self.site.warning:
            self._notices.warn(self.site.warning)
        self.drafter = Drafter(DIALECTS[self.site.dialect](self.site), self.folders, self.security)
        template().update({**self.drafter.usual_logs(), **template()})
        self.drafter.draft(kind, template())  # what this site cannot do raises here

        self._hush = Hush(self._options.silence_logs)
        self._undo.callback(self._hush.end)
        self.scheduler, self.addresses = await network.start_scheduler(
            self._options.scheduler_options, self.security, kind.options.interface
        )
        self.drafter.address = self.addresses.advertised
        errands = Errands(self.link, self._fleet, self.drafter, template, self._notices)
        self.reconciler = Reconciler(self.scheduler, self._fleet, errands, self._notices)
        self._undo.push_async_callback(self.reconciler.close)
        self.watch = Watch(self.scheduler, self._fleet, self.drafter, self._notices, adapts)
        self._undo.callback(self._quieten)
        if self._connection_file:
            connection.write(self._connection_file, self.addresses.advertised, self.security)

    async def stop(self) -> None:
        await self._undo.aclose()

    def _quieten(self) -> None:
        self.watch.task.cancel()
        if self._options.silence_logs:  # a closing scheduler mourns each result as lost
            self._hush.level = logging.CRITICAL

    def _current_orders(self) -> wire.Orders:
        jobs = self._fleet.live().values()
        doubt = self.reconciler and self.reconciler.errands.doubt
        self._orders.live = {job.job_id for job in jobs if job.terminated_at is None}
        self._orders.in_doubt = [doubt.submission] if doubt else []
        return self._orders

    async def _dismiss_keeper(self) -> None:
        orders = self._current_orders()
        keeper = self.link.release()
        if orders.live or orders.in_doubt:
            self._notices.muted = False
            self._notices.warn(self._left_behind(orders))
        elif keeper and not await keeper.ended(_KEEPER_EXIT_SECONDS):
            keeper.popen.kill()
        self._remove_files()

    def stop_without_loop(self) -> None:
        """At interpreter exit, for a cluster whose event loop has stopped."""
        if keeper := self.link.release():
            with contextlib.suppress(subprocess.TimeoutExpired):
                keeper.popen.wait(_KEEPER_EXIT_SECONDS)
        self._remove_files()

    def _remove_files(self) -> None:
        wire.remove(self._orders.secrets)
        for folder in (self.folders.logs, self.folders.logs.parent):
            if folder is self.folders.logs or self._options.log_directory == "dask-logs":
                with contextlib.suppress(OSError):  # it stays if it holds a log
                    folder.rmdir()

    def _left_behind(self, orders: wire.Orders) -> str:
        arrays = " ".join(sorted({split_id(job_id)[0] for job_id in orders.live}))
        command = self.drafter.dialect.cancel_command
        lines = ["The batch system did not answer, so jobs may remain."]
        if arrays:
            lines += [f"To cancel these {len(orders.live)} job(s), run: {command} {arrays}"]
        lines += [f"Look for jobs named {each.template['jobName']}." for each in orders.in_doubt]
        return "\n".join([*lines, "A background process keeps trying to cancel them for an hour."])
