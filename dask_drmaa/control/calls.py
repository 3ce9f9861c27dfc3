"""Calls to the keeper, with one warning for as long as the batch system gives no answers."""

import asyncio
import math
from time import monotonic
from typing import Any

from ..batch.keeper.client import KeeperClient
from ..errors import BatchSystemError, SubmissionError
from ..state.cluster import ClusterState

_SLOW_SECONDS = 10
#: An outage is over when no call has failed for this long.
_CALM_SECONDS = 120


class Calls:
    def __init__(self, state: ClusterState, keeper: KeeperClient, submit_advice: str) -> None:
        self._state, self.keeper, self._submit_advice = state, keeper, submit_advice
        self._failing: set[str] = set()
        self._failed_at = -math.inf

    @property
    def in_outage(self) -> bool:
        """Whether the warning of an outage still stands."""
        return monotonic() < self._failed_at + _CALM_SECONDS

    async def __call__(self, method: str, *arguments: object) -> Any:
        timer = asyncio.ensure_future(self._warn_if_slow())
        try:
            answer = await self.keeper.call(method, *arguments)
        except BatchSystemError as error:
            # One failure is no news, and a submission's is judged once it has been looked for.
            if method in self._failing and method != "submit":
                self._warn(str(error))
            self._failing.add(method)
            if method == "submit" and self._submit_advice and not _is_a_limit(error):
                error.args = (f"{error}\n{self._submit_advice}",)
            raise
        finally:
            timer.cancel()
        self._failing.discard(method)
        if not self.in_outage:
            self._state.events.clear("outage")
        return answer

    async def _warn_if_slow(self) -> None:
        for _ in range(_SLOW_SECONDS):  # in steps, so that a stall of this process counts as one
            await asyncio.sleep(1)
        self._warn(f"It has not answered for {_SLOW_SECONDS} s.")

    def _warn(self, words: str) -> None:
        self._failed_at = monotonic()
        if not self._state.closed:
            advice = "Connected workers carry on, and requests are tried again until it answers."
            text = f"Cannot reach the batch system. {words} {advice}"
            self._state.events.warn(text, "outage", holds=lambda: self._failing)


def _is_a_limit(error: BatchSystemError) -> bool:
    return isinstance(error, SubmissionError) and (error.retryable or error.too_large)
