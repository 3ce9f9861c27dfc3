"""What a call to dask-jobqueue would come to: keywords, over its configuration and its defaults."""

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

NO_LIMIT = ("0", "infinite", "infinity", "unlimited")
#: Shells whose lines bash mostly reads alike.
LIKE_BASH = ("zsh", "ksh", "mksh")
#: They decide what is booked, so where dask-jobqueue leaves them out, ``drmaa:`` does not add them.
BOOKING = (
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
    """Bytes, as Dask reads them: a lone letter, as in 8G, is decimal."""
    with contextlib.suppress(ValueError):
        if isinstance(value, str | Real):
            return units.size(parse_bytes(str(value)))
    raise ValueError('write a size with its unit, such as "8GB" or "500MiB"')


def seconds(text: str, read: Callable[[str], float | None]) -> timedelta | None:
    """``read`` knows the batch system's way to write a time. Our own is taken too."""
    if text.lower() in NO_LIMIT:
        return None
    return timedelta(seconds=read(text) or units.duration(text))


def time_check(read: Callable[[str], float | None]) -> checks.Check:
    """It keeps the text, in which ``job_directives_skip`` may look."""

    def check(value: Any) -> str:
        text = units.clock(value.total_seconds()) if isinstance(value, timedelta) else value
        seconds(text := checks.text(text).strip(), read)
        return str(text)

    return check


def _lines(value: Any) -> tuple[str, ...]:
    many = isinstance(value, list | tuple)
    return checks.lines([each for each in value if each is not None] if many else value)


def _shebang(value: Any) -> tuple[str, str]:
    """The shell's name, and its flags."""
    line = checks.text(value).partition("\n")[0].removeprefix("#!")
    shell, *flags = re.sub(r"^\s*\S*\benv +(-S +)?", "", line).split() or [""]
    if os.path.basename(shell) not in (*LIKE_BASH, "bash", "sh", "dash", "condor_submit"):
        raise ValueError(
            'the job script is bash. Write job_script_prologue in bash, and give "#!/bin/bash -l" '
            "to have your profile read"
        )
    return os.path.basename(shell), " ".join(flags)


def _directory(value: Any) -> str:
    return os.path.expandvars(str(defaults.with_known_variables(checks.text(value))))


#: Of every batch system. Each has the key of that name in the configuration, but for ``job_name``.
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
    """Each of dask-jobqueue's keywords, by its name. One that is not set is None."""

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
        self.warnings = list(_strays(config_name, keywords))
        given = {name: it for name, it in keywords.items() if it is not None}
        #: Keywords that go to ``DRMAACluster`` as they are.
        self.others = {name: it for name, it in given.items() if name not in self._checks}
        self._given = {k: None if v == "" else v for k, v in given.items() if k in self._checks}
        others = hints.cluster_keywords(self.others)
        with checks.along_with(options.CHECKS | self._checks, others, hints.LACKING):
            with checks.along_with(self._checks, self._given, {}):
                configured = self._configured()
            checked = checks.apply(self._checks, self._given)
            self._values = {"job_name": "dask-worker", **defaults, **configured, **checked}
            if not (self["cores"] and self["memory"]):
                raise self._error(
                    "The cluster needs the cores and the memory of a job, as in cores=8, "
                    f'memory="24GB". Give them as keywords, or under {self.section}.'
                )
        for old, new in hints.RENAMED.items():
            self._values[new] = self._values.get(new) or self._values.get(old) or ()

    def __getitem__(self, name: str) -> Any:
        return self._values.get(name)

    def skips(self, line: str) -> bool:
        """Whether dask-jobqueue would leave this line out of its script."""
        return any(text in line for text in self["job_directives_skip"])

    def unless_skipped(self, value: Any, line: str) -> Any:
        """``line`` is what dask-jobqueue writes for the value, with {} instead of that."""
        return None if value is None or self.skips(line.format(value)) else value

    def _error(self, mistake: object) -> ValueError:
        """With the warnings, which often hold the cause and would now not be shown."""
        return ValueError("\n".join([str(mistake), *self.warnings]))

    def _configured(self) -> dict[str, Any]:
        try:
            values = defaults.read_section(self.section, self._read)
        except ValueError as error:
            raise self._error(error) from None
        values.pop("job_name", None)
        return {"job_name" if key == "name" else key: it for key, it in values.items()}

    def _read(self, key: str, value: Any) -> Any:
        name = "job_name" if key == "name" else key
        if name in self._given or value is None:
            return None
        if name not in self._checks or key == "job_name":
            if value or value is False:
                where = f"{self.section}.{key.replace('_', '-')}"
                self.warnings.append(f"{where} is ignored, as by dask-jobqueue; {self._hint(key)}")
            return None
        if name == "scheduler_options":
            value = {str(it).replace("-", "_"): v for it, v in checks.mapping(value).items()}
        if type(value) is int and name in self._quoted:
            self._doubt_number(name, value)
        return checks.one(name, value, self._checks[name])

    def _hint(self, key: str) -> str:
        if key == "job_name":
            return "the key is name"
        if key in options.CHECKS and key not in BOOKING:
            return "put it under drmaa:"
        return hints.advice(key) or suggestion(key, ["name", *self._checks.keys() - {"job_name"}])

    def _doubt_number(self, name: str, number: int) -> None:
        doubt = defaults.bare_number(number)
        if name == "walltime" and number >= 3600:  # as minutes, hardly meant
            raise ValueError(doubt)
        if name != "walltime" or number >= 60:
            self.warnings.append(f"In Dask's configuration, {self.section}.{name}: {doubt}")


def _strays(config_name: str, keywords: Mapping[str, Any]) -> Iterator[str]:
    """Warnings of keys that stand beside the section, and so are not read."""
    section = f"jobqueue.{config_name}"
    for key, value in defaults.section("jobqueue").items():
        misspelt = key != config_name and str(key).lower() == config_name.lower()
        if misspelt or (value and not isinstance(value, Mapping)):
            yield f"jobqueue.{key} is ignored, as by dask-jobqueue. Keys go under {section}."
    unset = [it for it in BOOKING if not keywords.get(it, dask.config.get(f"{section}.{it}", None))]
    if unread := ", ".join(it for it in unset if dask.config.get(f"drmaa.{it}", None)):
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
