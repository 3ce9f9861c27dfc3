"""DRMAA job template attributes: which there are, and how overrides combine."""

import os
from collections.abc import Mapping
from typing import Any

from ..utils import checks


def _use_walltime(_: object) -> None:
    """Refuse any value of an attribute that sets a time limit."""
    raise ValueError("the drmaa package cannot set time limits; use walltime=")


def _directory(value: Any) -> str:
    """Return an absolute path, with DRMAA's placeholder for the home directory expanded."""
    return checks.path(checks.text(value).replace("$drmaa_hd_ph$", os.path.expanduser("~") + "/"))


CHECKS: dict[str, checks.Check] = {
    "args": checks.words,
    "blockEmail": checks.flag,
    "deadlineTime": checks.argument,
    "email": checks.lines,
    "errorPath": checks.argument,
    "inputPath": checks.argument,
    "jobCategory": checks.argument,
    "jobEnvironment": checks.environment,
    "jobName": checks.name,
    "jobSubmissionState": checks.one_of("drmaa_active", "drmaa_hold"),
    "joinFiles": checks.flag,
    "nativeSpecification": checks.argument,
    "outputPath": checks.argument,
    "remoteCommand": checks.argument,
    "startTime": checks.argument,
    "transferFiles": checks.argument,
    "workingDirectory": _directory,
    # These two are not DRMAA's.
    "submitCommand": checks.command,
    "cancelCommand": checks.command,
    "hardRunDurationLimit": _use_walltime,
    "hardWallclockTimeLimit": _use_walltime,
    "softRunDurationLimit": _use_walltime,
    "softWallclockTimeLimit": _use_walltime,
}


class Template(dict[str, Any]):
    """A cluster's attributes. A relative ``workingDirectory`` is made absolute as it is set."""

    def __init__(self, attributes: Mapping[str, Any]) -> None:
        self.update(attributes)

    def __setitem__(self, name: str, value: Any) -> None:
        is_directory = name == "workingDirectory" and isinstance(value, str | os.PathLike)
        if is_directory and not os.fspath(value).startswith(("/", "~", "$")):
            value = os.path.abspath(value) if value else value
        super().__setitem__(name, value)

    def update(self, *others: Any, **keywords: Any) -> None:
        for name, value in dict(*others, **keywords).items():
            self[name] = value

    def __reduce__(self) -> tuple[Any, ...]:
        """Copy and pickle as a plain dict."""
        return dict, (dict(self),)


def checked(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Check the attributes, and return a copy that shares nothing with the original."""
    values = checks.apply(CHECKS, attributes, "template attribute")
    return {name: value for name, value in values.items() if value is not None}


def combined(stored: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the stored attributes with ``overrides`` applied.

    ``args`` and ``nativeSpecification`` add to the stored values. All others replace them.
    """
    result = {**stored, **overrides}
    result["args"] = (*stored.get("args", ()), *overrides.get("args", ()))
    result["nativeSpecification"] = "\n".join(
        source.get("nativeSpecification", "") for source in (stored, overrides)
    )
    return result
