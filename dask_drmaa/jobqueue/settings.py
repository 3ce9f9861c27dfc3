"""Resolve dask-jobqueue's settings as it does: keywords, then its configuration, then defaults."""

import contextlib
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from datetime import timedelta
from numbers import Real
from typing import Any

import dask.config
from dask.utils import parse_bytes

from ..config import defaults, hints, options
from ..errors import suggestion
from ..utils import checks, units

#: Ways to write a walltime that means no limit.
NO_LIMIT = ("0", "infinite", "infinity", "unlimited")
#: Shells whose scripts usually also work in bash.
LIKE_BASH = ("zsh", "ksh", "mksh")
#: Keywords that decide what a job requests. They are not taken from ``drmaa:``, so that the request
#: stays the same as dask-jobqueue's.
REQUEST_KEYWORDS = (
    "nodes",
    "queue",
    "account",
    "project",
    "walltime",
    "job_cpu",
    "job_mem",
    "resource_spec",
    "script",
)


def size(value: Any) -> int:
    """Return the bytes in a size as Dask reads it: a lone letter, as in 8G, is decimal."""
    with contextlib.suppress(ValueError):
        if isinstance(value, str | Real):
            return units.size(parse_bytes(str(value)))
    raise ValueError('write a size with its unit, such as "8GB" or "500MiB"')


def seconds(text: str, read: Callable[[str], float | None]) -> timedelta | None:
    """Return a walltime, or None for no limit.

    ``read`` parses the batch system's format. Our own format, such as "2h", is accepted too.
    """
    if text.lower() in NO_LIMIT:
        return None
    return timedelta(seconds=read(text) or units.duration(text))


def time_check(read: Callable[[str], float | None]) -> checks.Check:
    """Return a walltime check that keeps their text, which ``job_directives_skip`` may match."""

    def check(value: Any) -> str:
        text = units.hms(value.total_seconds()) if isinstance(value, timedelta) else value
        seconds(text := checks.text(text).strip(), read)
        return str(text)

    return check


def _lines(value: Any) -> tuple[str, ...]:
    """Check a list of lines, leaving out those that are None."""
    many = isinstance(value, list | tuple)
    return checks.lines([line for line in value if line is not None] if many else value)


def _shebang(value: Any) -> tuple[str, str]:
    """Return the shell's name and its flags. Raise for a shell that is unlike bash."""
    line = checks.text(value).partition("\n")[0].removeprefix("#!")
    shell, *flags = re.sub(r"^\s*\S*\benv +(-S +)?", "", line).split() or [""]
    if os.path.basename(shell) not in (*LIKE_BASH, "bash", "sh", "dash", "condor_submit"):
        raise ValueError(
            'the job script is bash. Write job_script_prologue in bash, and give "#!/bin/bash -l" '
            "to have your profile read"
        )
    return os.path.basename(shell), " ".join(flags)


def _directory(value: Any) -> str:
    return os.path.expandvars(str(defaults.require_variables(checks.text(value))))


#: The keywords that all batch systems have. Each is also a key in the configuration, except that
#: the key for ``job_name`` is ``name``.
_CHECKS: dict[str, checks.Check] = {
    "cores": checks.positive,
    "memory": size,
    "processes": checks.positive,
    "python": checks.text,
    "interface": checks.word,
    "death_timeout": lambda value: units.timeout(value) if value else None,
    "local_directory": checks.text,
    "log_directory": _directory,
    "shared_temp_directory": _directory,
    "shebang": _shebang,
    "job_name": checks.name,
    "worker_command": lambda value: " ".join(checks.lines(value)),
    "scheduler_options": checks.mapping,
    **dict.fromkeys(["worker_extra_args", "extra"], _lines),
    **dict.fromkeys(["job_extra_directives", "job_extra"], checks.directives),
    **dict.fromkeys(["job_script_prologue", "env_extra"], _lines),
    **dict.fromkeys(["job_directives_skip", "header_skip"], _lines),
}


class Settings:
    """The value of each of dask-jobqueue's keywords, as ``settings[name]``. Unset ones are None."""

    def __init__(
        self,
        keywords: Mapping[str, Any],
        config_name: str,
        own_checks: Mapping[str, checks.Check],
        defaults: Mapping[str, Any],
        quoted: Collection[str],
    ) -> None:
        self._checks, self._quoted = {**_CHECKS, **own_checks}, quoted
        self.section = f"jobqueue.{config_name}"
        self.warnings = list(_unread_keys(config_name, keywords))
        given = {name: value for name, value in keywords.items() if value is not None}
        #: Keywords that go to ``DRMAACluster`` as they are.
        self.others = {name: value for name, value in given.items() if name not in self._checks}
        self._given = {k: None if v == "" else v for k, v in given.items() if k in self._checks}
        others = options.expand_shortcuts(self.others)
        with checks.also_reporting(options.CHECKS | self._checks, others, hints.advice()):
            with checks.also_reporting(self._checks, self._given, {}):
                configured = self._configured()
            checked = checks.apply(self._checks, self._given)
            self._values = {"job_name": "dask-worker", **defaults, **configured, **checked}
            if not (self["cores"] and self["memory"]):
                raise self._error(
                    "The cluster needs the cores and the memory of a job, as in cores=8, "
                    f'memory="24GB". Give them as keywords, or under {self.section}.'
                )
        for old, new in hints.DEPRECATED.items():
            self._values[new] = self._values.get(new) or self._values.get(old) or ()

    def __getitem__(self, name: str) -> Any:
        return self._values.get(name)

    def skips(self, line: str) -> bool:
        """Return whether dask-jobqueue would leave this line out of its script."""
        return any(text in line for text in self["job_directives_skip"])

    def unless_skipped(self, value: Any, line: str) -> Any:
        """Return ``value``, or None if ``job_directives_skip`` matches its line.

        ``line`` is what dask-jobqueue writes for the value, with {} where the value goes.
        """
        return None if value is None or self.skips(line.format(value)) else value

    def _error(self, mistake: object) -> ValueError:
        """Return an error that includes the warnings, which often explain it and would be lost."""
        return ValueError("\n".join([str(mistake), *self.warnings]))

    def _configured(self) -> dict[str, Any]:
        """Return the checked values of the configuration's section, by keyword."""
        try:
            values = defaults.read_section(self.section, self._read)
        except ValueError as error:
            raise self._error(error) from None
        values.pop("job_name", None)
        return {"job_name" if key == "name" else key: value for key, value in values.items()}

    def _read(self, key: str, value: Any) -> Any:
        """Check one configured value. Return None if a keyword overrides it or it is ignored."""
        name = "job_name" if key == "name" else key
        if name in self._given or value is None:
            return None
        if name not in self._checks or key == "job_name":
            if value or value is False:
                where = f"{self.section}.{key.replace('_', '-')}"
                self.warnings.append(f"{where} is ignored, as by dask-jobqueue; {self._hint(key)}")
            return None
        if name == "scheduler_options":
            value = {str(k).replace("-", "_"): v for k, v in checks.mapping(value).items()}
        if type(value) is int and name in self._quoted:
            self._warn_of_number(name, value)
        return checks.apply_one(name, value, self._checks[name])

    def _hint(self, key: str) -> str:
        """Return what to write instead of a key that dask-jobqueue does not read."""
        if key == "job_name":
            return "the key is name"
        if key in options.CHECKS and key not in REQUEST_KEYWORDS:
            return "put it under drmaa:"
        known = ["name", *self._checks.keys() - {"job_name"}]
        return hints.advice().get(key) or suggestion(key, known)

    def _warn_of_number(self, name: str, number: int) -> None:
        """Warn of a number that YAML may have made from other text, or raise if that is likely."""
        advice = defaults.bare_number_advice(number)
        if name == "walltime" and number >= 3600:  # far more likely 1:00:00 than 3600 minutes
            raise ValueError(advice)
        if name != "walltime" or number >= 60:
            self.warnings.append(f"In Dask's configuration, {self.section}.{name}: {advice}")


def _unread_keys(config_name: str, keywords: Mapping[str, Any]) -> Iterator[str]:
    """Yield warnings of configured keys that are not read, because they are outside the section."""
    section = f"jobqueue.{config_name}"
    for key, value in defaults.section("jobqueue").items():
        misspelt = key != config_name and str(key).lower() == config_name.lower()
        if misspelt or (value and not isinstance(value, Mapping)):
            yield f"jobqueue.{key} is ignored, as by dask-jobqueue. Keys go under {section}."
    unset = [
        name
        for name in REQUEST_KEYWORDS
        if not keywords.get(name, dask.config.get(f"{section}.{name}", None))
    ]
    if unread := ", ".join(name for name in unset if dask.config.get(f"drmaa.{name}", None)):
        yield (
            f"dask-jobqueue's clusters do not take {unread} from the drmaa: configuration. "
            f"Use keywords, or {section}."
        )


def check_section(config_name: str) -> None:
    """Raise if the user has named a section that is not there."""
    if dask.config.get(f"jobqueue.{config_name}", None) is None:
        sections = defaults.section("jobqueue")
        hint = f" {suggestion(config_name, sections)}" if sections else ""
        raise ValueError(
            f"Bad config_name={config_name!r}: Dask's configuration has no jobqueue.{config_name}."
            + hint
        )
