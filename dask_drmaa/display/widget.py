"""The live view in a notebook. Importing this module needs ipywidgets, which is optional.

It uses only the stock widgets, since users of a site's JupyterHub cannot install any others.
"""

import asyncio
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

from distributed import Status
from ipywidgets import HTML, Button, Dropdown, HBox, Layout, Text, VBox
from tornado.ioloop import PeriodicCallback

from ..control.interface import PoolStatus
from ..errors import BatchSystemError
from ..utils.output import counted, ipython_shell
from . import html

_REFRESH_SECONDS = 1
#: The controls stand below this section of the overview.
_ABOVE_CONTROLS = "addresses"
#: For a pool that has no size yet, the box for the maximum proposes this many jobs.
_PROPOSED_JOBS = 10


class Widget:
    """A cluster's overview, with controls that show and change a pool's size."""

    def __init__(
        self, cluster: Any, sections: Callable[[], Mapping[str, str]], is_handle: bool
    ) -> None:
        self._render, self._controls = sections, _Controls(cluster, self.update, is_handle)
        self._sections = {name: HTML(layout=Layout(margin="0")) for name in sections()}
        children = list(self._sections.values())
        children.insert(list(self._sections).index(_ABOVE_CONTROLS) + 1, self._controls.box)
        self.box = VBox(children)
        self.update()
        if cluster.status is not Status.closed:
            timer = PeriodicCallback(self.update, 1000 * _REFRESH_SECONDS)
            cluster.periodic_callbacks["cluster-repr"] = timer  # Dask stops it at the close
            cluster.loop.add_callback(timer.start)

    def update(self) -> None:
        """Redraw the sections that have changed, and the controls."""
        for name, content in self._render().items():
            _show(self._sections[name], content)
        self._controls.update()


class _Controls:
    """The boxes and buttons that scale and close a cluster, and a line for their errors."""

    def __init__(self, cluster: Any, redraw: Callable[[], None], is_handle: bool) -> None:
        self._cluster, self._redraw, self._is_handle = cluster, redraw, is_handle
        self._pool = Dropdown(description="Pool", **_field(150))
        self._workers = self._box("Workers", self._scale)
        self._minimum = self._box("Minimum", self._adapt)
        self._maximum = self._box("Maximum", self._adapt, placeholder="any")
        #: The pool's name and the three texts that were last written to the boxes.
        self._written: tuple[str, ...] = ("", "", "", "")
        scale, adapt = self._button("Scale", self._scale), self._button("Adapt", self._adapt)
        close = self._button("Detach" if self._is_handle else "Close", self._close_or_ask)
        self._message, self._busy_note = HTML(), HTML()
        answers = [
            self._button("Close anyway", cluster.close),
            self._button("Keep running", lambda: None),
        ]
        answers[0].button_style = "danger"
        self._question = HBox(answers, layout=Layout(display="none"))
        groups = [
            [self._pool],
            [self._workers, scale],
            [self._minimum, self._maximum, adapt],
            [close],
        ]
        self._inputs = [*(control for group in groups for control in group), *answers]
        row = HBox([*map(HBox, groups), self._busy_note], layout=Layout(flex_flow="row wrap"))
        layout = Layout(margin=f"8px 0 0 {html.INDENT}")
        self.box = VBox([row, self._message, self._question], layout=layout)
        _show(self._message, "")
        self._cells = _CellWatch(self._enable)
        self.update()
        self._pool.observe(lambda _: self.update(), "value")

    def update(self) -> None:
        """Set the controls to the chosen pool's settings."""
        pools = self._cluster.controller.snapshot().pools
        if self._pool.options != (names := tuple(pools)):
            chosen, self._pool.options = self._pool.value, names
            self._pool.value = chosen or names[0]
        self._pool.layout.display = None if len(names) > 1 else "none"
        name, texts = self._pool.value, _box_texts(pools[self._pool.value])
        # A box is written only when its setting changes, so that what the user is typing stays.
        boxes = self._workers, self._minimum, self._maximum
        for box, old, new in zip(boxes, self._written[1:], texts, strict=True):
            if old != new or name != self._written[0]:
                box.value = new
        self._written = name, *texts
        if self._cluster.status is Status.closed:
            self._cells.stop()
        self._enable()
        note = "The controls are off while a cell runs." if self._cells.is_running else ""
        _show(self._busy_note, note and html.text(note, style=f"color: {html.GREY}"))

    def _enable(self) -> None:
        """Turn the controls off while a cell runs, or a click would take effect after it."""
        for control in self._inputs:
            control.disabled = self._cells.is_running or self._cluster.status is Status.closed

    def _box(self, label: str, action: Callable[[], object], placeholder: str = "") -> Any:
        """Return a box for a number, in which Enter runs ``action``."""

        def receive(_: object, message: Mapping[str, Any], _buffers: object) -> None:
            if message.get("event") == "submit":
                self._run(action)

        box = Text(description=label, placeholder=placeholder, **_field(120))
        box.on_msg(receive)
        return box

    def _button(self, label: str, action: Callable[[], object]) -> Any:
        button = Button(description=label, layout=Layout(width="auto", margin="2px 12px 2px 2px"))
        button.on_click(lambda _: self._run(action))
        return button

    def _run(self, action: Callable[[], object]) -> None:
        """Do what the user has asked for, and show any error below the controls."""
        _show(self._message, "")
        self._question.layout.display = "none"
        try:
            if inspect.iscoroutine(outcome := action()):  # closing an asynchronous cluster
                self._closing = asyncio.ensure_future(outcome)
        except (BatchSystemError, ConnectionError, RuntimeError, ValueError) as error:
            _show(self._message, html.alert("Error", str(error), html.RED))
        self._redraw()

    def _scale(self) -> None:
        self._cluster.pools[self._pool.value].scale(_number(self._workers))

    def _adapt(self) -> None:
        maximum = _number(self._maximum) if self._maximum.value.strip() else math.inf
        if not maximum:
            raise ValueError("With a maximum of 0, no task could run. Raise it.")
        self._cluster.pools[self._pool.value].adapt(minimum=_number(self._minimum), maximum=maximum)

    def _close_or_ask(self) -> Any:
        unfinished = self._cluster.controller.snapshot().tasks.unfinished
        if self._is_handle or not unfinished:
            return self._cluster.close()
        loss = f"That would drop {counted(unfinished, 'unfinished task')}, and all results."
        _show(self._message, html.alert("Close the cluster?", loss, html.AMBER))
        self._question.layout.display = None
        return None


class _CellWatch:
    """Knows whether the notebook is running a cell, and calls ``on_change`` when that changes."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self._on_change, self._shell = on_change, ipython_shell()
        self.is_running = bool(self._shell and self._shell.displayhook.exec_result)
        self._hooks = (
            {"pre_run_cell": self._begin, "post_run_cell": self._end} if self._shell else {}
        )
        for event, hook in self._hooks.items():
            self._shell.events.register(event, hook)

    def _begin(self, _: object) -> None:
        self.is_running = True
        self._on_change()

    def _end(self, _: object) -> None:
        self.is_running = False
        self._on_change()

    def stop(self) -> None:
        hooks, self._hooks, self.is_running = self._hooks, {}, False
        for event, hook in hooks.items():
            self._shell.events.unregister(event, hook)


def _box_texts(pool: PoolStatus) -> tuple[str, str, str]:
    """Return what the boxes for workers, minimum and maximum should say."""
    proposed = 0, pool.wanted or _PROPOSED_JOBS * pool.spec.workers
    least, most = (pool.settings or proposed)[:2]
    return str(pool.wanted), str(least), "" if most == math.inf else str(most)


def _number(box: Any) -> int:
    if not box.value.strip().isdecimal():
        raise ValueError(f"{box.description} must be a whole number, not {box.value!r}.")
    return int(box.value)


def _field(width: int) -> dict[str, Any]:
    return {"layout": {"width": f"{width}px"}, "style": {"description_width": "initial"}}


def _show(widget: Any, content: str) -> None:
    """Set an HTML widget's content. An empty one would still take up a line."""
    widget.value, widget.layout.display = content, None if content else "none"
