"""Open a session, trying each backend in turn for ``backend="auto"``."""

from __future__ import annotations

import shutil
from dataclasses import replace

from ..dialects import Site
from ..errors import BatchSystemError, LibraryLoadError, LibraryNotFoundError, UnreachableError
from .link import Link
from .wire import Orders

# Never "local", which would put workers on a login node unannounced.
_AUTO = ("drmaa", "slurm", "htcondor")


async def open_session(link: Link, orders: Orders) -> Site:
    """Settle ``orders.backend``, which ``link`` must give to its keepers."""
    if orders.backend != "auto":
        return await _site(link)

    errors: dict[str, BatchSystemError] = {}
    for backend in _AUTO:
        orders.backend = backend
        try:
            site = await _site(link)
        except BatchSystemError as error:
            errors[backend] = error
            await link.discard()
            continue
        if isinstance(fault := errors.get("drmaa"), LibraryLoadError):
            return replace(site, warning=f"Using the commands of {site.system}, because {fault}")
        return site

    # The error is that of the backend which came closest to working.
    kind = type(errors["drmaa"])
    if kind is LibraryNotFoundError and (shutil.which("squeue") or shutil.which("condor_q")):
        kind = UnreachableError
    tried = "".join(f"\n  {backend}: {error}" for backend, error in errors.items())
    raise kind(
        f"No batch system can be used from here.{tried}\n"
        'To run the workers on this machine instead, pass backend="local".'
    )


async def _site(link: Link) -> Site:
    site: Site = await link.call("site")
    return site
