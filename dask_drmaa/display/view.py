"""How a cluster shows itself: as text, as HTML, as a notebook widget, and through its logs."""

import asyncio
import importlib.util
import inspect
import math
from collections.abc import Callable
from typing import Any

from distributed import Status
from distributed.utils import Log, Logs
from tornado.ioloop import PeriodicCallback

from ..control.history import History, JobRecord
from ..control.interface import Control
from ..dask_ext.cluster import BaseCluster
from ..errors import BatchSystemError
from ..jobscript.logs import tail
from . import html
from .jobs import counts
from .overview import overview

_REFRESH_SECONDS = 1


class ClusterView:
    """Renders one cluster. The cluster's display methods call it."""

    def __init__(self, cluster: BaseCluster, control: Control, history: History) -> None:
        self._cluster, self._control, self._history = cluster, control, history
        self._widget: _Widget | None = None

    def text(self) -> str:
        """Return the cluster's ``repr``."""
        cluster, kind = self._cluster, type(self._cluster).__name__
        if cluster.status is Status.closed:
            return f"{kind}({cluster.name!r}, closed)"
        return (
            f"{kind}({cluster.name!r}, {cluster.scheduler_address!r}, "
            f"workers={self._history.workers()}, jobs: {counts(self._history.jobs().values())})"
        )

    def html(self) -> str:
        """Return the overview of the cluster's pools, usage, warnings and jobs."""
        title = f"{type(self._cluster).__name__} {self._cluster.name}"
        return overview(title, self._control, self._history, self._cluster.status is Status.closed)

    def widget(self) -> Any:
        """Return the live notebook widget, or None if ipywidgets is not installed."""
        cluster = self._cluster
        if not self._widget and importlib.util.find_spec("ipywidgets"):
            self._widget = _Widget(cluster, self.html)
            if cluster.status is not Status.closed:
                timer = PeriodicCallback(self._widget.update, 1000 * _REFRESH_SECONDS)
                cluster.periodic_callbacks["cluster-repr"] = timer  # Dask stops it at the close
                cluster.loop.add_callback(timer.start)
        return self._widget and self._widget.box

    def refresh(self) -> None:
        """Update the widget at once, if there is one."""
        if self._widget:
            self._widget.update()

    async def job_logs(self) -> Logs:
        """Read the log files of the jobs that have no worker to ask, or that have lost a node."""
        logs = Logs()
        for job in self._history.jobs().values():
            has_no_worker = not job.status.addresses and not job.status.waits
            if has_no_worker or job.status.failed_node is not None:
                logs.update(await asyncio.to_thread(_read_logs, job))
        return logs


def _read_logs(job: JobRecord) -> dict[str, Log]:
    """Return the end of a job's error log, and of the log of each of its nodes."""
    nodes = range(job.status.array.nodes) if job.status.array.node_log else ()
    paths = {job.job_id: job.stderr, **{f"{job.job_id} node {n}": job.node_log(n) for n in nodes}}
    return {name: Log(text) for name, path in paths.items() if (text := tail(path, 1000))}


class _Widget:
    """A cluster's overview in a notebook, below controls that show and change a pool's size."""

    def __init__(self, cluster: Any, render: Callable[[], str]) -> None:
        from ipywidgets import HTML, Dropdown, HBox, IntText, Layout, VBox  # an optional package

        self._cluster, self._render = cluster, render
        self._overview, self._error = HTML(), HTML()
        field = {"layout": {"width": "140px"}, "style": {"description_width": "initial"}}
        self._pool = Dropdown(description="Pool", **field)
        self._boxes = [
            IntText(description=label, **field) for label in ("Workers", "Minimum", "Maximum")
        ]
        scale, adapt = self._button("Scale", self._scale), self._button("Adapt", self._adapt)
        close = self._button("Close", cluster.close)
        close.button_style = "danger"
        self._controls = [self._pool, self._boxes[0], scale, *self._boxes[1:], adapt, close]
        #: The pool's name and the three numbers that were last written to the boxes.
        self._shown: tuple[str, int, int, int] | None = None
        row = HBox(self._controls, layout=Layout(flex_flow="row wrap", margin="0 0 8px"))
        self.box = VBox([row, self._error, self._overview])
        self.update()
        self._pool.observe(lambda _: self.update(), "value")

    def update(self) -> None:
        """Redraw the overview, and set the controls to the chosen pool's settings."""
        self._overview.value = self._render()
        snapshot = self._cluster.controller.snapshot()
        if self._pool.options != (names := tuple(snapshot.pools)):
            chosen, self._pool.options = self._pool.value, names
            self._pool.value = chosen or names[0]
        self._pool.layout.display = None if len(names) > 1 else "none"
        pool = snapshot.pools[self._pool.value]
        least, most = (pool.settings or (pool.wanted, pool.wanted))[:2]
        most = snapshot.max_jobs * pool.spec.workers if most == math.inf else int(most)
        settings = self._pool.value, pool.wanted, least, most
        # A box is written only when its setting changes, so that what the user is typing stays.
        before = self._shown if self._shown and self._shown[0] == settings[0] else (None,) * 4
        for box, old, new in zip(self._boxes, before[1:], settings[1:], strict=True):
            if old != new:
                box.value = new
        self._shown = settings
        for control in self._controls:
            control.disabled = self._cluster.status is Status.closed

    def _button(self, label: str, action: Callable[[], object]) -> Any:
        """Return a button that runs ``action``, and shows any error below the controls."""
        from ipywidgets import Button, Layout

        def press(_: object) -> None:
            try:
                self._error.value = ""
                if inspect.iscoroutine(outcome := action()):  # closing an asynchronous cluster
                    self._closing = asyncio.ensure_future(outcome)
            except (BatchSystemError, ConnectionError, RuntimeError, ValueError) as error:
                self._error.value = html.line(str(error), "color: #e0401a")
            self.update()

        button = Button(description=label, layout=Layout(width="70px", margin="2px 20px 2px 2px"))
        button.on_click(press)
        return button

    def _scale(self) -> None:
        self._cluster.pools[self._pool.value].scale(self._boxes[0].value)

    def _adapt(self) -> None:
        _, minimum, maximum = (box.value for box in self._boxes)
        if not maximum:
            raise ValueError("With a maximum of 0, no task could run. Raise it.")
        self._cluster.pools[self._pool.value].adapt(minimum=minimum, maximum=maximum)
