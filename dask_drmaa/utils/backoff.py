"""Exponential back-off between requests to a batch system."""

from dataclasses import dataclass


@dataclass
class Backoff:
    """Pauses in seconds, each ``factor`` times as long as the last, up to ``longest``.

    The default for ``longest`` keeps an idle cluster under one request in 10 s, with room for the
    sessions' occasional other requests.
    """

    shortest: float = 0.5
    longest: float = 11
    factor: float = 1.5
    _pauses: int = 0

    def next_pause(self) -> float:
        """Return the next pause, and count it."""
        self._pauses += 1
        return self.pause_number(self._pauses)

    def reset(self) -> None:
        """Start again from the shortest pause."""
        self._pauses = 0

    def pause_number(self, number: int) -> float:
        """Return the length of a pause by its number, from 1, for a caller that keeps the count."""
        return min(self.shortest * self.factor ** min(number - 1, 100), self.longest)

    def pause_after(self, seconds: float) -> float:
        """Return the pause that is reached after this long, for tries that take time themselves."""
        return min(max(self.shortest, (self.factor - 1) * seconds), self.longest)
