"""Validate single values that the user gives.

A check takes a value and returns it in its one internal form. For a bad value it raises ValueError
with a phrase that says what to give instead, and ``apply`` adds the keyword's name.
"""

import contextlib
import math
import operator
import os
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping
from decimal import Decimal
from typing import Any

from ..errors import suggestion

Check = Callable[[Any], Any]

#: Linux refuses to start a program with one argument or variable of this many bytes.
_ARGUMENT_BYTES = 2**17
#: Our limit for all arguments together, and again for all variables. Linux usually allows twice
#: this for the two together.
_TOTAL_BYTES = 2**20
#: The largest count. Arithmetic with floats is exact up to here.
_LARGEST = 10**15


def apply(
    checks: Mapping[str, Check],
    values: Mapping[str, Any],
    what: str = "keyword",
    advice: Mapping[str, str] = {},
) -> dict[str, Any]:
    """Run the check of the same name on each value, and return the checked values.

    None means "not set", and is not checked. All mistakes are raised in one error, which is a
    TypeError if a name is unknown and else a ValueError. ``what`` is that error's word for a name.
    ``advice`` says what to use instead of a name that users may know from another library.
    """
    checked = {}
    mistakes = []
    for name, value in values.items():
        try:
            if name in checks:
                checked[name] = None if value is None else checks[name](value)
            elif name in advice:
                mistakes.append(f"There is no {what} {name!r} here: {advice[name]}.")
            else:
                mistakes.append(f"Unknown {what} {name!r}. {suggestion(name, checks)}")
        except ValueError as error:
            # An environment may hold passwords.
            shown = name if checks[name] is environment else f"{name}={_shown(value)}"
            mistakes.append(f"Bad {shown}: {error}")
    if mistakes:
        raise (TypeError if values.keys() - checks.keys() else ValueError)("\n".join(mistakes))
    return checked


def _shown(value: object) -> str:
    is_huge = isinstance(value, int) and abs(value) > _LARGEST**2  # repr() may refuse such a number
    return f"{Decimal(value):.0e}" if is_huge else f"{value!r:.500}"  # type: ignore[arg-type]


@contextlib.contextmanager
def also_reporting(
    checks: Mapping[str, Check], values: Mapping[str, Any], advice: Mapping[str, str]
) -> Iterator[None]:
    """If the block raises for a bad value, add the mistakes in ``values`` to the same error.

    Those would be checked only later, and the user should learn of all mistakes at once.
    """
    try:
        yield
    except (TypeError, ValueError) as error:
        try:
            apply(checks, values, advice=advice)
        except (TypeError, ValueError) as further:
            raise type(error)(f"{error}\n{further}") from None
        raise


def apply_one(name: str, value: Any, check: Check) -> Any:
    """Check a single value, and name it in the error as ``apply`` does."""
    return apply({name: check}, {name: value})[name]


def count(value: Any, least: int = 0) -> int:
    """Accept a whole number of at least ``least``, also as text or as a float such as 4.0."""
    limit = ""
    with contextlib.suppress(TypeError, ValueError):
        whole = isinstance(value, str) or (isinstance(value, float) and value.is_integer())
        number = int(value) if whole else operator.index(value)
        if least <= number <= _LARGEST and not isinstance(value, bool):
            return number
        limit = f", and at most {_LARGEST:,}" if number > _LARGEST else ""
    raise ValueError(f"give a whole number, {least} or more{limit}")


def positive(value: Any) -> int:
    """Accept a whole number of at least 1."""
    return count(value, least=1)


def between(least: int, most: int) -> Check:
    """Return a check that accepts a whole number in this range."""

    def check(value: Any) -> int:
        if (number := count(value, least)) > most:
            raise ValueError(f"give at most {most:,}")
        return number

    return check


def flag(value: Any) -> bool:
    """Accept True or False, also as text."""
    if isinstance(value, str):
        value = {"true": True, "false": False}.get(value.lower())
    if value not in (True, False):
        raise ValueError("give True or False")
    return bool(value)


def one_of(*valid: str) -> Check:
    """Return a check that accepts only these choices."""

    def check(value: Any) -> str:
        if value not in valid:
            raise ValueError(f"there is no such choice. {suggestion(value, valid)}")
        return str(value)

    return check


def text(value: Any) -> str:
    """Accept text, a path or a number as text, unless it has a NUL character."""
    if isinstance(value, bytes | os.PathLike):
        value = os.fsdecode(value)
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise ValueError(f"give text, not {type(value).__name__}")
    if "\0" in str(value):
        raise ValueError("a NUL character cannot be passed to a job")
    return str(value)


def argument(value: Any, limit: int = _ARGUMENT_BYTES) -> str:
    """Accept text that is short enough to be passed to a program."""
    if (size := len(os.fsencode(text(value)))) >= limit:
        raise ValueError(
            f"that is {size:,} bytes, and a job can be given less than {limit // 1024:,} KiB. "
            "Put it in a file that the nodes can read"
        )
    return text(value)


def word(value: Any) -> str:
    """Accept text that is safe inside a native option, where a space or quote would end it."""
    if not re.fullmatch(r"[\w.,:@/*+=-]+", argument(value)) or text(value).startswith("-"):
        raise ValueError("give one word, of letters, digits and . , : @ / * + = _ -")
    return text(value)


def name(value: Any) -> str:
    """Accept a name of ASCII letters, digits and a few signs, which starts with no sign but _."""
    if not re.fullmatch(r"\w[\w.+-]*", argument(value), re.ASCII):
        raise ValueError("give a name of letters, digits and _, and after the first also . + -")
    return text(value)


def path(value: Any) -> str:
    """Accept a path, and make it absolute with ``~`` expanded."""
    return os.path.abspath(os.path.expanduser(text(value)))


def existing_file(value: Any) -> str:
    """Accept the path of a file that exists."""
    if not os.path.isfile(path(value)):
        raise ValueError(f"there is no file {path(value)}")
    return path(value)


def lines(value: Any) -> tuple[str, ...]:
    """Accept a list of strings. A single string counts as a list of one."""
    many = isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)
    return tuple(map(text, value if many else [value]))


def words(value: Any) -> tuple[str, ...]:
    """Accept a list of arguments. A single string is split as a shell would split it."""
    arguments = shlex.split(argument(value)) if isinstance(value, str) else lines(value)
    argument("".join(arguments), _TOTAL_BYTES)
    return tuple(map(argument, arguments))


def command(value: Any) -> tuple[str, ...]:
    """Accept a program and its arguments. A string that names a file is not split at spaces."""
    arguments = lines(value) if isinstance(value, str) and os.path.isfile(value) else words(value)
    if not arguments:
        raise ValueError("give a program to run")
    return (os.path.expanduser(arguments[0]), *arguments[1:])


def directives(value: Any) -> tuple[str, ...]:
    """Accept options for the batch system as a string, a list of strings, or a dict."""
    if isinstance(value, Mapping):
        value = [_directive(str(key), setting) for key, setting in value.items()]
    options = lines(value)
    argument(" ".join(options))
    return options


def _directive(key: str, setting: Any) -> str:
    """Write one item of a dict as an option, or as HTCondor's ``key = value``.

    The setting is None where YAML has read ``{-p main}`` as a key without a value.
    """
    if setting is None:
        return key
    return f"{key} {shlex.quote(str(setting))}" if key.startswith("-") else f"{key} = {setting}"


def mapping(value: Any) -> dict[str, Any]:
    """Accept a mapping, and return it as a dict."""
    if not isinstance(value, Mapping):
        raise ValueError(f"give a dict, not {type(value).__name__}")
    return dict(value)


def environment(value: Any) -> dict[str, str]:
    """Accept environment variables that can be passed to a job."""
    variables = {}
    for key, setting in mapping(value).items():
        if not re.fullmatch(r"[A-Za-z_]\w*", str(key), re.ASCII):
            raise ValueError(f"{key!r} cannot be the name of an environment variable")
        try:
            variables[key] = text(setting)
            argument(f"{key}={variables[key]}")
        except ValueError as error:
            raise ValueError(f"for {key}, {error}") from None
    argument("".join(variables.values()), _TOTAL_BYTES)
    return variables


def resources(value: Any) -> dict[str, float]:
    """Accept Dask resources: one-word names with finite amounts that are not negative."""
    amounts = {}
    for key, amount in mapping(value).items():
        with contextlib.suppress(OverflowError, TypeError, ValueError):
            if re.fullmatch(r"[^\s,=]+", key) and 0 <= float(amount) < math.inf:
                amounts[key] = float(amount)
                continue
        raise ValueError('give one-word names and their amounts, such as {"GPU": 1}')
    return amounts
