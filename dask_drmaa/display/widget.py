"""A cluster in a notebook: its overview, kept up to date, and controls that show its settings."""

import asyncio
import inspect
import math
from collections.abc import Callable
from typing import Any

from distributed import Status
from ipywidgets import HTML, Button, Dropdown, HBox, IntText, Layout, VBox

from ..errors import BatchSystemError
from . import html


class ClusterWidget:
    def __init__(self, cluster: Any) -> None:
        self._cluster = cluster
        self._overview, self._error = HTML(), HTML()
        field = {"layout": {"width": "140px"}, "style": {"description_width": "initial"}}
        self._pool = Dropdown(description="Pool", **field)
        self._boxes = [IntText(description=it, **field) for it in ("Workers", "Minimum", "Maximum")]
        scale, adapt = self._button("Scale", self._scale), self._button("Adapt", self._adapt)
        close = self._button("Close", cluster.close)
        close.button_style = "danger"
        self._controls = [self._pool, self._boxes[0], scale, *self._boxes[1:], adapt, close]
        self._shown: tuple[str, int, int, int] | None = None
        row = HBox(self._controls, layout=Layout(flex_flow="row wrap", margin="0 0 8px"))
        self.box = VBox([row, self._error, self._overview])
        self.update()
        self._pool.observe(lambda _: self.update(), "value")

    def update(self) -> None:
        cluster, closed = self._cluster, self._cluster.status is Status.closed
        self._overview.value = cluster._repr_html_()
        snapshot = cluster.controller.snapshot()
        if self._pool.options != (names := tuple(snapshot.pools)):
            chosen, self._pool.options = self._pool.value, names
            self._pool.value = chosen or names[0]
        self._pool.layout.display = None if len(names) > 1 else "none"
        pool = snapshot.pools[self._pool.value]
        least, most = (pool.settings or (pool.wanted, pool.wanted))[:2]
        most = snapshot.max_jobs * pool.spec.workers if most == math.inf else int(most)
        settings = self._pool.value, pool.wanted, least, most
        # A box changes only with its setting, so that what someone is typing stays.
        before = self._shown if self._shown and self._shown[0] == settings[0] else (None,) * 4
        for box, old, new in zip(self._boxes, before[1:], settings[1:], strict=True):
            if old != new:
                box.value = new
        self._shown = settings
        for each in self._controls:
            each.disabled = closed

    def _button(self, label: str, action: Callable[[], object]) -> Any:
        def press(_: object) -> None:
            try:
                self._error.value = ""
                if inspect.iscoroutine(outcome := action()):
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
