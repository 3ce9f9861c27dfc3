"""Native options, which are options in a batch system's own words, and how to read their values."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Option:
    """One native option. Two with the same key ask for the same thing."""

    key: str
    flag: str
    values: tuple[str, ...] = ()

    @property
    def value(self) -> str:
        return " ".join(self.values)


#: Options by their keys. Of several with the same key, this has the last.
Options = Mapping[str, Option]


@dataclass(frozen=True)
class NativeRequest:
    """A request in one batch system's words."""

    #: All options in one string, as libdrmaa takes them.
    native: str
    #: The same options, one for each line of a script's header.
    options: tuple[str, ...]
    #: The same options, as unquoted arguments of the submit command.
    arguments: tuple[str, ...]
    #: The time limit that the options ask for, after any rounding.
    walltime: float | None
    #: The memory that the user's own options ask for, if they do.
    memory: int | None
    warnings: tuple[str, ...]
    #: Template attributes that the user has given as native options.
    attributes: Mapping[str, str]
    #: The keys of those ``Dialect.extras`` that are in this request.
    extras: tuple[str, ...]


def by_key(options: Iterable[Option]) -> dict[str, Option]:
    return {option.key: option for option in options}


def value(options: Options, key: str) -> str:
    """Return the value of the option with this key, or ""."""
    return options[key].value if key in options else ""


def setting(options: Options, key: str) -> str:
    """Return what follows the name in an option of the form ``name=value``, or ""."""
    return value(options, key).partition("=")[2]


def without_comment(line: str) -> str:
    """Cut a line at the first unquoted word that starts with #."""
    before = re.match(r"""((?:[^'"#]|'[^']*'|"[^"]*"|(?<=\S)#)*?)(?<!\S)#""", line)
    return before[1] if before else line


def read_clock(text: str, last_unit: int = 1) -> float | None:
    """Return the seconds in ``[[H:]M:]S``, or in ``[H:]M`` if ``last_unit`` is 60, or else None."""
    if not re.fullmatch(r"\d*(:\d*){0,2}", text):
        return None
    parts = reversed(text.split(":"))
    return sum(int(part or 0) * 60**place for place, part in enumerate(parts)) * last_unit or None


def quote_without_escapes(word: str) -> str:
    """Quote a value for a libdrmaa that knows both kinds of quote, and no escapes."""
    if re.fullmatch(r"""[^\s'"]+""", word):
        return word
    for quote in "\"'":
        if quote not in word:
            return f"{quote}{word}{quote}"
    raise ValueError(f"A native option cannot hold both kinds of quote: {word!r}")


def unquoted(word: str) -> str:
    """Check a value for a libdrmaa that splits native options at every space, and return it."""
    if re.search(r"\s", word):
        raise ValueError(f"This libdrmaa cannot take a native option with a space: {word!r}")
    return word
