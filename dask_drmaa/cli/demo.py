"""``dask-drmaa demo``: count primes on two workers."""

import asyncio
import math
from collections import Counter
from typing import Any

from distributed import get_worker

from ..cluster import DRMAACluster
from ..errors import BatchSystemError

_LIMIT, _PARTS = 20_000_000, 40


def count_primes(start: int, stop: int) -> tuple[str, int]:
    """The worker's name, and how many primes there are from ``start`` to below ``stop``."""
    start = max(start, 2)
    is_prime = bytearray([1]) * (stop - start)
    for factor in range(2, math.isqrt(stop) + 1):
        first = max(factor * factor, math.ceil(start / factor) * factor)
        is_prime[first - start :: factor] = bytes(len(range(first, stop, factor)))
    return str(get_worker().name), sum(is_prime)


def _cluster(keywords: dict[str, Any]) -> DRMAACluster:
    keywords["connection_file"] = None  # a configured one may be in use
    try:
        return DRMAACluster(**keywords)
    except BatchSystemError:
        if keywords.get("backend", "auto") != "auto":
            raise
        print("No batch system can be used from here; `dask-drmaa doctor` says why.")
    keywords["scheduler_options"].setdefault("host", "127.0.0.1")
    return DRMAACluster(**{**keywords, "backend": "local"})


def run(keywords: dict[str, Any], timeout: str = "10m") -> int:
    with _cluster(keywords) as cluster, cluster.get_client() as client:
        site = cluster.controller.snapshot().site
        print(f"Starting two workers on {site.system} (backend {site.backend!r}).", flush=True)
        cluster.scale(2)
        try:
            cluster.wait_for_workers(2, timeout)
        except asyncio.TimeoutError:
            print(cluster.jobs)
            raise TimeoutError(f"The workers did not come in {timeout}. See --timeout.") from None
        edges = range(0, _LIMIT + 1, _LIMIT // _PARTS)
        results = client.gather(client.map(count_primes, edges[:-1], edges[1:]))
        print(f"\nThere are {sum(count for _, count in results):,} primes below {_LIMIT:,}.")
        for name, parts in sorted(Counter(name for name, _ in results).items()):
            print(f"Worker {name} counted {parts} of the {_PARTS} parts.")
        print(f"\n{cluster.jobs}")
    return 0
