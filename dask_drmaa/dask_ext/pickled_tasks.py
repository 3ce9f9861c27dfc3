"""Send tasks so that a worker unpickles them one by one, and survives if it cannot.

Dask unpickles tasks as it reads a batch of messages from the scheduler. At the first error the
worker would close, as if the scheduler had gone. It would also import the user's modules before it
has handled the message that pins them.
"""

from typing import Any, NamedTuple

from distributed.protocol import pickle


class PickledTask(NamedTuple):
    """What a worker receives instead of a task."""

    pickled: bytes
    buffers: list[Any]

    def load(self) -> Any:
        return pickle.loads(self.pickled, buffers=self.buffers)


class TaskEnvelope:
    """Wraps a task on the scheduler. It arrives as a ``PickledTask``."""

    def __init__(self, run_spec: object) -> None:
        self._run_spec = run_spec
        #: Kept, since Dask pickles a second time what mentions ``__main__``.
        self._pickled: tuple[bytes, list[Any]] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        if self._pickled is None:
            buffers: list[Any] = []
            self._pickled = pickle.dumps(self._run_spec, buffer_callback=buffers.append), buffers
        return PickledTask, self._pickled
