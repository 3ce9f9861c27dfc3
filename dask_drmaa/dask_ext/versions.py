"""Compare the versions of Python and Dask that the driver and a node have."""

import functools
from collections.abc import Mapping
from typing import Any

from distributed.versions import get_versions

#: These must match in the driver and on the nodes, or they cannot read each other's messages.
_PACKAGES = ("python", "dask", "distributed")


@functools.cache
def installed() -> dict[str, str]:
    """Return this process's versions."""
    return _relevant(get_versions()["packages"])


def mismatch(node: Mapping[str, Any], driver: Mapping[str, Any]) -> str:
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
