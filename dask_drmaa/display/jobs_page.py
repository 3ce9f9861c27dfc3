"""The dashboard's page ``/jobs``, which shows the same overview as a notebook."""

from collections.abc import Callable, Mapping

from tornado.web import RequestHandler

from ..dask_ext import dashboard
from ..dask_ext.scheduler import Scheduler

_HEAD = """<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="color-scheme" content="light dark">
<meta name="viewport" content="width=device-width">
<title>Dask: Jobs</title>
<body style="font: 14px sans-serif; margin: 24px">
<p><a href="status">Dask's dashboard</a></p>
<p id="held" role="status" hidden style="position: fixed; top: 0; right: 24px; padding: 4px 8px;
   border: 1px solid; background: Canvas">
The part with your selection is not updated until you click elsewhere.</p>
<script>
const shown = new Map();
async function refresh() {
  try {
    const answer = await fetch(location.href, {signal: AbortSignal.timeout(30000)});
    const page = new DOMParser().parseFromString(await answer.text(), "text/html");
    const selection = getSelection();
    let isHeld = false;
    for (const {id, innerHTML} of page.querySelectorAll("section")) {
      const section = document.getElementById(id);
      if (innerHTML === (shown.get(id) ?? section.innerHTML)) continue;
      if (id !== "staleness" && !selection.isCollapsed && selection.containsNode(section, true)) {
        isHeld = true;
      } else {
        section.innerHTML = innerHTML;
        shown.set(id, innerHTML);
      }
    }
    document.getElementById("held").hidden = !isHeld;
  } catch {
    // The section "staleness" reveals itself when it is no longer replaced.
  }
  setTimeout(refresh, 2000);
}
setTimeout(refresh, 2000);
</script>
"""


def add_jobs_page(scheduler: Scheduler, sections: Callable[[], Mapping[str, str]]) -> None:
    """Add the page to the dashboard. The browser fetches ``sections()`` again every 2 s."""

    class Jobs(RequestHandler):
        def get(self) -> None:
            body = "".join(
                f'<section id="{name}">{it}</section>' for name, it in sections().items()
            )
            self.write((_HEAD + body).encode(errors="replace"))

    dashboard.add_page(scheduler, "jobs", Jobs)
