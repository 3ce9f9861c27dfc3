"""The HTTP servers of the scheduler and the workers: their links, pages, and who may read them."""

import contextlib
import os
import re
import socket
from collections.abc import Sequence
from typing import Any

from distributed import Worker
from distributed.comm.addressing import unparse_host_port
from distributed.utils import format_dashboard_link
from tornado import web

from ..utils import peers, permissions

_REFUSAL_PAGE = """\
<!doctype html>
<title>This Dask dashboard is private</title>
<h1>This Dask dashboard is private</h1>
<p>It answers only the user who started the cluster, and those whom that user has named.
{reason}</p>
<p>If you expected your own dashboard, check its port in <code>cluster.dashboard_link</code>. From
another host, open an SSH tunnel that ends on the dashboard's host, as yourself.</p>
<p>To let others in, the owner starts the cluster with <code>share_with=</code>.</p>
"""


def host_and_port(scheduler: Any) -> tuple[str, int]:
    """Return where the dashboard listens. Dask would give the scheduler's host instead."""
    server = scheduler.http_server
    is_everywhere = server.address in peers.EVERYWHERE
    return socket.gethostname() if is_everywhere else server.address, server.port


def link(host: str, port: int) -> str:
    """Return a dashboard's URL, by this process's setting ``distributed.dashboard.link``."""
    try:
        return str(format_dashboard_link(host, port))
    except (LookupError, ValueError):  # the link template may want a variable of JupyterHub's
        return f"http://{unparse_host_port(host, port)}/status"


def add_page(scheduler: Any, name: str, handler: type[web.RequestHandler]) -> None:
    """Add a page to the dashboard, and to its menu if Bokeh serves one."""
    application, prefix = scheduler.http_application, scheduler.drmaa_http_prefix
    application.add_handlers(".*", [(re.escape(f"{prefix}/{name}"), handler)])
    for bokeh in application.applications:
        with contextlib.suppress(AttributeError, KeyError):  # the page does without its entry
            variables = bokeh._applications["/status"].application.handlers[0]._func.args[1]
            variables["pages"] = [*variables["pages"][:2], name, *variables["pages"][2:]]


def guard(server: Any, share_with: Sequence[str] = (), admits_other_hosts: bool = True) -> None:
    """Let a Tornado ``HTTPServer`` answer only its owner, on all routes and websockets.

    The kernel says which user has connected, so links need no token. An SSH tunnel or JupyterHub's
    proxy connects as the user who runs it.

    Nothing tells who is asking from another host. With ``admits_other_hosts`` they are all let in,
    since the user has chosen to listen on the network.
    """
    answer = server.start_request

    def start_request(connection: Any, request: Any) -> Any:
        user = peers.tcp_user(connection.stream.socket) if connection.stream.socket else None
        if user is None:
            if admits_other_hosts and not peers.is_this_host(connection.context.address[0]):
                return answer(connection, request)
            reason = "It cannot tell which user you are."
        elif user == os.geteuid() or (share_with and permissions.is_among(user, share_with)):
            return answer(connection, request)
        else:
            reason = "You have connected as another user."
        routes: Any = [(".*", _Refusal, {"reason": reason})]
        refusing = web.Application(routes, log_function=lambda _: None)
        return refusing.start_request(connection, request)

    server.start_request = start_request


def guard_worker(worker: Worker, share_with: Sequence[str] = ()) -> None:
    """Guard a worker's server. Other hosts are admitted only if the user has chosen its address.

    By default ``dask worker`` listens on all interfaces, which is no request to share.
    """
    has_default_address = worker._dashboard_address in (None, ":0")
    guard(worker.http_server, share_with, admits_other_hosts=not has_default_address)


def guard_starting_worker(worker: Any) -> None:
    """Guard the server of a worker that has yet to start it, and that runs no preload of ours."""

    def start_and_guard(*arguments: Any, **keywords: Any) -> None:
        type(worker).start_http_server(worker, *arguments, **keywords)
        guard_worker(worker)

    worker.start_http_server = start_and_guard


class _Refusal(web.RequestHandler):
    def initialize(self, reason: str) -> None:
        self._why = reason

    def prepare(self) -> None:
        self.set_status(403)
        self.finish(_REFUSAL_PAGE.format(reason=self._why))
