"""Divide an allocation into places, each of which holds one job of the cluster."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ..backends.allocation import Allocation, Node
from ..backends.launchers import Launcher
from ..backends.requests import share_of
from ..utils import units

#: The keywords that come from the grant, unless they are given.
GRANTED = ("nodes", "cores", "memory", "gpus")
_UNITS = {
    "nodes": "node(s)",
    "cores": "core(s) on a node",
    "processes": "core(s) on a node",
    "memory": "MiB on a node",
    "gpus": "GPU(s) on a node",
}
#: For the driver and its scheduler, unless a core's share is more, or the node is small.
_DRIVER_MEMORY = 2048 * units.MiB


class Place(NamedTuple):
    launcher: Launcher
    allocation_id: str
    host: str
    #: Among the places of its node.
    number: int
    cores: int
    memory: int | None
    #: Positions among the node's GPUs, and how many of those there are.
    gpus: tuple[int, ...]
    gpus_of_node: int


def divide(allocation: Allocation, asked: Mapping[str, Any]) -> tuple[list[Place], dict[str, Any]]:
    """The places, each node's first before any second, and the keywords of their jobs."""
    # Whoever wants fewer nodes is best served by those without the driver.
    nodes = sorted(allocation.nodes, key=lambda node: node.has_driver)[: asked.get("nodes")]
    most = {name: max(getattr(node, name) or 0 for node in nodes) for name in GRANTED[1:]}
    limits = {**most, "nodes": len(allocation.nodes), "processes": most["cores"]}
    check(asked, limits, f"{allocation} has")
    places = [place for node in nodes for place in _places(allocation, node, asked)]
    keywords = {
        "n_workers": len(nodes) * asked.get("processes", 1),
        "cores": most["cores"],
        "memory": max(place.memory or 0 for place in places) or None,
        "gpus": max(len(place.gpus) for place in places),
    }
    return sorted(places, key=lambda place: place.number), {**keywords, **asked, "nodes": 1}


def check(asked: Mapping[str, Any], most: Mapping[str, int], whose: str) -> None:
    """A memory of 0 is one that is not known."""
    for name, limit in most.items():
        if (asked.get(name) or 0) > limit and (limit or name != "memory"):
            wanted, has = asked[name], limit
            if name == "memory":
                wanted, has = f"{units.mebibytes(wanted)}MiB", units.mebibytes(has)
            raise ValueError(f"Bad {name}={wanted}: {whose} {has} {_UNITS[name]}.")


def _places(allocation: Allocation, node: Node, asked: Mapping[str, Any]) -> list[Place]:
    cores, memory = node.cores, node.memory
    if node.has_driver:
        cores = max(1, cores - 1)
        memory = memory and max(memory - max(memory // node.cores, _DRIVER_MEMORY), memory // 2)
    room = {"cores": cores, "memory": memory, "gpus": node.gpus}
    fits = [have // asked[name] for name, have in room.items() if have and asked.get(name)]
    count = max(1, min(fits)) if "cores" in asked else 1
    return [
        Place(
            allocation.launcher,
            allocation.job_id,
            node.name,
            number,
            min(cores, asked.get("cores", cores)),
            memory and memory // count,
            tuple(share_of(list(range(node.gpus)), number, count)),
            node.gpus,
        )
        for number in range(count)
    ]
