"""What a handle and its service send each other, over one connection to the scheduler.

Each side first sends a plain dict with its release, which any release can read. Then requests and
replies follow as pickles. Raise the protocol in ``record.RELEASE`` when their contents change.
"""

from typing import Any, NamedTuple

from ..control.interface import Event, Snapshot

#: The scheduler's handler.
HANDLER = "drmaa_attach"


class Request(NamedTuple):
    number: int
    method: str
    #: A pickle of their own, so that one which the service cannot read fails only this request.
    arguments: bytes


class Reply(NamedTuple):
    """It brings the handle up to date, so that a call's effect shows as soon as that returns."""

    number: int
    result: Any
    error: Exception | None
    events: list[Event]
    snapshot: Snapshot
