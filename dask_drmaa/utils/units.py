"""Read and write sizes and times as users type them. Ambiguous input is refused."""

import math
import re
from datetime import timedelta
from numbers import Real

MiB = 2**20

_NUMBER = r"(\d+\.?\d*(?:e\+?\d+)?|\.\d+)"
_SECONDS = {
    "ms": 0.001,
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], 3600),
    **dict.fromkeys(["d", "day", "days"], 86400),
    **dict.fromkeys(["w", "week", "weeks"], 604800),
}


def read_size(text: str, bare: int = 1) -> int | None:
    """Return the bytes in a size such as "8GB", or None if the text is no size.

    ``bare`` is the unit, in bytes, of a number that has none.
    """
    match = re.fullmatch(rf"{_NUMBER}\s*(?:([kmgt])(i?b?)|(b))?", text.strip().lower())
    if not match:
        return None
    number, prefix, suffix, in_bytes = match.groups()
    if not prefix:
        unit = 1 if in_bytes else bare
    else:
        # A lone letter, as in "8G", is a power of 1024, as it is to the batch systems.
        unit = (1000 if suffix == "b" else 1024) ** ("kmgt".index(prefix) + 1)
    size = float(number) * unit
    return math.ceil(size) if math.isfinite(size) else None


def size(value: object) -> int:
    """Return an amount of memory in bytes, or raise ValueError.

    Less than 1 MiB is refused, since it is most likely a number whose unit was forgotten.
    """
    amount = read_size(str(value)) if isinstance(value, str | Real) else None
    if amount is None or amount < MiB:
        raise ValueError('write a size with its unit, such as "8GB", "8GiB" or "500MiB"')
    return amount


def duration(value: object) -> float:
    """Return the seconds in a timedelta or in a time with its unit, or raise ValueError."""
    if isinstance(value, timedelta):
        seconds: float | None = value.total_seconds()
    else:
        seconds = _read_duration(value.strip().lower()) if isinstance(value, str) else None
    if seconds is None or not 0 < seconds < math.inf:
        raise ValueError(
            'write a time with its unit, such as "90m", "1.5h", "01:30:00" or "2-00:00:00"'
        )
    return seconds


def timeout(value: object) -> float:
    """Like ``duration``, but take a bare number as seconds, as Dask does."""
    if isinstance(value, int | float) and value <= 0:
        raise ValueError("give a time above 0")
    return duration(f"{value}s" if re.fullmatch(_NUMBER, str(value)) else value)


def _read_duration(text: str) -> float | None:
    """Return the seconds in "[D-]H:MM:SS" or in terms such as "1h 30m", or else None."""
    if match := re.fullmatch(r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)", text):
        days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
        return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    term = rf"{_NUMBER}\s*([a-z]+)\s*"
    terms = re.findall(term, text)
    if re.sub(term, "", text) or any(unit not in _SECONDS for _, unit in terms):
        return None
    return sum(float(number) * _SECONDS[unit] for number, unit in terms)


def hms(seconds: float) -> str:
    """Format seconds as H:MM:SS, rounded up."""
    minutes, rest = divmod(math.ceil(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"


def short_time(seconds: float) -> str:
    """Format seconds with at most two units, such as "2h 05m" or "42s"."""
    minutes, seconds = divmod(max(0, int(seconds)), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h {minutes:02}m"
    return f"{minutes}m {seconds:02}s" if minutes else f"{seconds}s"


def short_size(size: float) -> str:
    """Format bytes as whole MiB, or from 1 GiB on as GiB with at most one decimal."""
    return f"{round(size / MiB / 1024, 1):g} GiB" if size >= 1024 * MiB else f"{size / MiB:.0f} MiB"


def mebibytes(size: float) -> int:
    """Return bytes as whole MiB, rounded up."""
    return math.ceil(size / MiB)
