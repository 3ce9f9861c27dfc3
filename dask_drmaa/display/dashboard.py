"""The dashboard's Jobs page. It needs no Bokeh."""

from collections.abc import Callable

from distributed import Scheduler
from tornado.web import RequestHandler

from ..scheduling import network

_PAGE = """<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="color-scheme" content="light dark">
<title>Dask: Jobs</title>
<body style="font: 14px sans-serif; margin: 24px">
<p><a href="status">Dask's dashboard</a></p>
<main>{}</main>
<script>
const main = document.querySelector("main");
async function refresh() {{
  try {{
    const page = await (await fetch(location.href)).text();
    const fresh = new DOMParser().parseFromString(page, "text/html").querySelector("main");
    if (getSelection().isCollapsed) main.innerHTML = fresh.innerHTML;
    document.title = "Dask: Jobs";
    main.style.opacity = 1;
  }} catch {{
    document.title = "Dask: Jobs (the cluster does not answer)";
    main.style.opacity = 0.4;
  }}
  setTimeout(refresh, 2000);
}}
setTimeout(refresh, 2000);
</script>
</html>
"""


def add_jobs_page(scheduler: Scheduler, content: Callable[[], str]) -> None:
    class Jobs(RequestHandler):
        def get(self) -> None:
            self.write(_PAGE.format(content()).encode(errors="replace"))

    network.add_page(scheduler, "jobs", Jobs)
