"""Find batch systems: the built-in ones, and plug-ins in the entry point group below.

Scanning entry points is slow, and loading one runs another package's code. So both happen only when
the built-in systems cannot answer the question, and a broken plug-in fails only those who name it.
"""

import functools
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from ..errors import BatchSystemError, LibraryLoadError, UnreachableError
from ..utils import checks
from . import gridengine, htcondor, local, lsf, pbs, slurm
from .dialect import Dialect
from .requests import Site
from .system import Allocation, BatchSystem

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

ENTRY_POINT_GROUP = "dask_drmaa.backends"
#: In the order in which ``backend="auto"`` and ``backend="allocation"`` try them.
BUILT_IN = (
    slurm.SYSTEM,
    htcondor.SYSTEM,
    pbs.PBS_PRO,
    pbs.TORQUE,
    lsf.SYSTEM,
    gridengine.SYSTEM,
    local.ALLOCATION,
    local.SYSTEM,
)
#: The dialects of the built-in systems, by name.
DIALECTS = {system.name: system.dialect for system in BUILT_IN}
_BACKENDS = ("drmaa", *(system.backend for system in BUILT_IN if system.backend))
_loaded = {system.name: system for system in BUILT_IN}


@functools.cache
def plugins() -> dict[str, "EntryPoint"]:
    """Return the installed entry points by name, unloaded. None can replace a built-in system."""
    from importlib.metadata import entry_points

    taken = {"auto", *_BACKENDS, *DIALECTS}
    found = entry_points(group=ENTRY_POINT_GROUP)
    return {entry.name: entry for entry in found if entry.name not in taken}


def find(name: str) -> BatchSystem:
    """Return the system with this name or backend name, loading its plug-in if need be."""
    for system in loaded_systems():
        if name in (system.name, system.backend):
            return system
    if not (entry := plugins().get(name)):
        raise BatchSystemError(
            f"No installed package provides the backend {name!r}. Install the one that does in "
            "this Python environment."
        )
    try:
        system = entry.load()
        if not isinstance(system, BatchSystem) or {system.name, system.backend or name} != {name}:
            raise TypeError(f"it must be a BatchSystem named {name!r}")
    except (Exception, SystemExit) as error:
        raise BatchSystemError(
            f"The backend {name!r} cannot be loaded from {entry.value} ({type(error).__name__}: "
            f"{error}). Reinstall the package that provides it, or choose another backend."
        ) from error
    _loaded[name] = system
    return system


def loaded_systems() -> list[BatchSystem]:
    """Return the built-in systems and the plug-ins that are in use, without a scan."""
    return list(_loaded.values())


def all_systems() -> Iterator[BatchSystem]:
    """Yield the built-in systems and then, if the caller reads on, each plug-in that loads."""
    yield from BUILT_IN
    for name in plugins():
        with suppress(BatchSystemError):
            yield find(name)


def dialect_for(site: Site) -> Dialect:
    """Return the dialect in which requests to ``site`` are written."""
    return find(site.dialect).dialect(site)


def recognise(drms_info: str) -> BatchSystem:
    """Return the system whose libdrmaa describes itself as ``drms_info``."""
    for system in all_systems():
        if system.library and re.match(system.library.drms_info, drms_info):
            return system
    names = ", ".join(map(repr, drmaa_dialect_names()))
    raise LibraryLoadError(
        f"This libdrmaa calls its batch system {drms_info!r}, which is not one that we recognise. "
        f"Say whose options it takes with dialect=, one of {names}."
    )


def backend_names() -> list[str]:
    """Return the values that ``backend=`` takes, apart from "auto"."""
    return [*_BACKENDS, *plugins()]


def drmaa_dialect_names() -> list[str]:
    """Return the values that ``dialect=`` takes."""
    return sorted(system.name for system in all_systems() if system.library)


def check_backend(value: Any) -> str:
    """Check the value of ``backend=``. Only a name that is not built in costs a scan."""
    value = _in_our_case(value, ("auto", *_BACKENDS))
    is_built_in = value in ("auto", *_BACKENDS)
    return str(value if is_built_in else checks.one_of("auto", *backend_names())(value))


def check_dialect(value: Any) -> str:
    """Check the value of ``dialect=``. Only a name that is not built in costs a scan."""
    value = _in_our_case(value, DIALECTS)
    is_built_in = value in [system.name for system in BUILT_IN if system.library]
    if is_built_in or (value in list(plugins()) and find(value).library):
        return str(value)
    return str(checks.one_of(*drmaa_dialect_names())(value))


def _in_our_case(value: Any, built_in: Iterable[str]) -> Any:
    """Return the name of the system that differs from ``value`` only in case, or ``value``."""
    if (lower := str(value).strip().lower()) in built_in:
        return lower
    return next((name for name in plugins() if name.lower() == lower), value)


def foreign_options() -> tuple[dict[str, str], dict[str, str]]:
    """Return options of submit commands that users try as keywords, for hints in errors.

    The first dict gives our keyword for an option. The second has the options without one, each
    as the submit command spells it.
    """
    keywords: dict[str, str] = {}
    directives: dict[str, str] = {}
    for system in loaded_systems():
        keywords.update(system.keyword_hints)
        directives.update(system.directive_hints)
    return keywords, directives


def in_a_job(environ: Mapping[str, str]) -> bool:
    """Return whether ``environ`` is that of a job of any loaded system."""
    return any(system.variables.in_job in environ for system in loaded_systems())


def site_environment() -> dict[str, str]:
    """Return the variables that another process needs to reach the same batch system."""
    names = [name for system in all_systems() for name in system.variables.site]
    names += ["DRMAA_LIBRARY_PATH", "PATH", "LD_LIBRARY_PATH"]
    return {name: os.environ[name] for name in names if name in os.environ}


def read_allocation() -> Allocation:
    """Return the job's nodes, what it has on each, and when it ends. This call may block."""
    titles = []
    for system in all_systems():
        if not system.read_allocation:
            continue
        titles.append(system.title)
        if os.environ.get(variable := system.variables.in_allocation):
            try:
                return system.read_allocation(os.environ)
            except (KeyError, OSError, ValueError, UnreachableError) as error:
                what = f"{error} is missing" if isinstance(error, KeyError) else error
                raise UnreachableError(
                    f"Cannot find out what the job that has set ${variable} was granted: {what}"
                ) from None
    raise BatchSystemError(
        'backend="allocation" uses the nodes of the job that it runs in, and this process is not '
        f"in a job of {', '.join(titles[:-1])} or {titles[-1]}. Run it in a batch script or under "
        "salloc. To submit jobs, leave out backend=; to use only this machine, pass "
        'backend="local".'
    )
