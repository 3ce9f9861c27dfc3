"""Why jobs wait, where that takes a request of its own and so is asked sparingly."""

import time
from collections.abc import Callable, Iterable

from ..jobs import Report, State, split_id

_FIRST_SECONDS = 3
#: Between two requests, once every array has had its first.
_REPEAT_SECONDS = 120


class Explanations:
    """One job stands for its whole array."""

    def __init__(self, explain: Callable[[str], Report]) -> None:
        self._explain = explain
        #: For each array: when to ask next, and the last answer.
        self._arrays: dict[str, tuple[float, Report]] = {}

    def update(self, queued: Iterable[str]) -> dict[str, Report]:
        """For the array of each of these jobs. It asks about one at most."""
        now, examples = time.monotonic(), {split_id(job_id)[0]: job_id for job_id in queued}
        new = now + _FIRST_SECONDS, Report(State.QUEUED)
        arrays = self._arrays = {array: self._arrays.get(array, new) for array in examples}
        first = min(arrays, key=lambda array: arrays[array][0], default=None)
        if first and arrays[first][0] <= now:
            last = max(now, *(due for due, _ in arrays.values()))
            arrays[first] = last + _REPEAT_SECONDS, self._explain(examples[first])
        return {array: report for array, (_, report) in arrays.items()}
