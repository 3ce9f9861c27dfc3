"""Divide an allocation into places, each of which holds one job of the cluster."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ..backends.launchers import Launcher
from ..backends.requests import share_of
from ..backends.system import Allocation, Node
from ..utils import units
from ..utils.output import counted

#: The keywords that default to what the allocation was granted.
GRANTED = ("nodes", "cores", "memory", "gpus")
_NOUNS = {"nodes": "node", "cores": "core", "processes": "core", "gpus": "GPU"}
#: Memory kept for the driver and its scheduler. They get one core's share if that is more, and
#: never more than half of the node's memory.
_DRIVER_MEMORY = 2048 * units.MiB


class Place(NamedTuple):
    """The part of a node in an allocation that one job of the cluster gets."""

    launcher: Launcher
    allocation_id: str
    host: str
    #: The position of this place among those on the same node.
    number: int
    cores: int
    memory: int | None
    #: The positions of this place's GPUs among those of the node.
    gpus: tuple[int, ...]
    #: How many GPUs the whole node has.
    gpus_of_node: int
    #: In a heterogeneous job, the number of the component that has the node.
    component: int | None = None


def divide(allocation: Allocation, asked: Mapping[str, Any]) -> tuple[list[Place], dict[str, Any]]:
    """Return the places in an allocation, and the keywords of the jobs that fill them.

    The first place of every node comes before the second of any, so that jobs spread over nodes.
    """
    # If the user asks for fewer nodes than there are, leave out the driver's node first.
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
    """Raise if a keyword asks for more than its limit in ``most``.

    A memory limit of 0 means that the limit is unknown. ``whose`` begins the error's explanation.
    """
    for name, limit in most.items():
        if (asked.get(name) or 0) > limit and (limit or name != "memory"):
            if name == "memory":
                wanted, has = f"{units.mebibytes(asked[name])}MiB", f"{units.mebibytes(limit)} MiB"
            else:
                wanted, has = asked[name], counted(limit, _NOUNS[name])
            where = "" if name == "nodes" else " on a node"
            raise ValueError(f"Bad {name}={wanted}: {whose} {has}{where}.")


def _places(allocation: Allocation, node: Node, asked: Mapping[str, Any]) -> list[Place]:
    """Divide one node into places, keeping a core and some memory free if the driver is there."""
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
            node.component,
        )
        for number in range(count)
    ]
