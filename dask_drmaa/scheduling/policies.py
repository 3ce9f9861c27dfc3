"""Tell an adaptive policy from a person.

Dask's Adaptive calls the same ``scale`` and ``scale_down`` as people do, but its choice must not
end adaptation or a pause, nor lose data. One that is made by hand does not even tell its cluster
that it exists. So we extend its constructor, and mark each round of an Adaptive that has a cluster
of ours. Those of other clusters are left as they are.
"""

import functools
import weakref
from contextvars import ContextVar
from typing import Any

from distributed import Adaptive

#: True for the duration of ``Adaptive.adapt()``, in its task alone.
called_by_policy = ContextVar("called_by_policy", default=False)


@functools.cache
def mark_adaptives_of(cluster_class: type) -> None:
    construct = Adaptive.__init__

    @functools.wraps(construct)
    def construct_and_mark(adaptive: Any, *arguments: Any, **keywords: Any) -> None:
        construct(adaptive, *arguments, **keywords)
        if isinstance(adaptive.cluster, cluster_class):
            # A weak reference, since an Adaptive stops when its owner drops it.
            adaptive.adapt = functools.partial(_marked, weakref.WeakMethod(adaptive.adapt))

    Adaptive.__init__ = construct_and_mark  # type: ignore[assignment,method-assign]


async def _marked(adapt: Any, *arguments: Any, **keywords: Any) -> Any:
    token = called_by_policy.set(True)
    try:
        return await adapt()(*arguments, **keywords)
    finally:
        called_by_policy.reset(token)
