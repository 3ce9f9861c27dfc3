"""Dask's configuration: our defaults under ``drmaa:``, and what is passed on to workers."""

import copy
import json
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import dask.config

from ..errors import suggestion
from ..utils import checks
from . import hints, options, places, template

#: Meaningless or harmful on a worker.
_DRIVER_ONLY = {"drmaa", "scheduler", "scheduler-address", "tls", "require-encryption"}
_NO_NUMBERS = {"walltime", "queue", "account", "project", "job_name", "name"}
#: Paths that a site's file can give for each user.
_EXPANDED = {"log_directory", "connection_file", "python", "script"}


def parse(keywords: Mapping[str, Any]) -> tuple[options.ClusterOptions, options.JobOptions]:
    """From a cluster's keywords, in any spelling, and from the configuration."""
    keywords = hints.cluster_keywords(keywords)
    if keywords.get("backend") == "allocation":  # configured sizes are those of submitted jobs
        keywords = {**dict.fromkeys(["n_workers", "processes", *places.GRANTED]), **keywords}
    combined = combine({name: it for name, it in keywords.items() if name != "template" or it})
    of_cluster, of_jobs = options.parse(combined)
    return replace(of_cluster, warnings=tuple(hints.warnings(combined))), of_jobs


def combine(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """``keywords`` over the configured defaults. Dicts are merged, and other values replaced."""
    with checks.along_with(options.CHECKS, keywords, hints.LACKING):
        configured = read_section("drmaa", _default)
    combined = {name: value for name, value in configured.items() if value is not None}
    for name, value in keywords.items():
        if isinstance(value, Mapping) and isinstance(combined.get(name), Mapping):
            value = {**combined[name], **value}
        combined[name] = value
    return combined


def section(path: str) -> Mapping[str, Any]:
    found = dask.config.get(path, None) or {}
    if not isinstance(found, Mapping):
        raise ValueError(f"In Dask's configuration, {path} must hold keys, not {found!r}.")
    return found


def read_section(path: str, read: Callable[[str, Any], Any]) -> dict[str, Any]:
    """Keywords, each from ``read(name, value)``. One error names the keys of all mistakes."""
    keywords, mistakes = {}, []
    for key, value in section(path).items():
        name = str(key).replace("-", "_")
        try:
            keywords[name] = read(name, None if value == "" else value)
        except (TypeError, ValueError) as error:
            mistakes.append(f"In Dask's configuration, {path}.{key}: {error}")
    if mistakes:
        raise ValueError("\n".join(mistakes))
    return keywords


def _default(name: str, value: Any) -> Any:
    if value is None:
        return None
    value = _as_meant(name, value)
    checks.apply(options.CHECKS, {name: value})
    if name == "template":
        template.checked(value)
    return value


def _as_meant(name: str, value: Any) -> Any:
    """Undo what YAML and Dask have made of the text, or raise where that cannot be done."""
    if name not in options.CHECKS:
        hint = hints.advice(name) or suggestion(name, options.CHECKS)
        raise ValueError(f"there is no such key; {hint}")
    if isinstance(value, Mapping):
        value = _respelt(name, value)
    if name == "scheduler_job" and isinstance(value, Mapping):
        return checks.apply({key: partial(_as_meant, key) for key in value}, value)
    if name == "env" and isinstance(value, Mapping):
        return {key: _spelt(f"env__{key}", each, float) for key, each in value.items()}
    if name in _EXPANDED:
        return dask.config.expand_environment_variables(with_known_variables(value))
    return _spelt(name, value, int, float) if name in _NO_NUMBERS else value


def _spelt(name: str, value: Any, *doubtful: type) -> Any:
    if type(value) not in doubtful:
        return value
    text = os.environ.get(f"DASK_DRMAA__{name.upper()}")
    if text is not None and dask.config.interpret_value(text) == value:
        return text
    raise ValueError(bare_number(value))


def bare_number(value: float) -> str:
    return (
        f"{value} is a bare number, which may not be what you wrote: YAML reads 10:00:00 as "
        "36000, 0123 as 83 and 3.10 as 3.1. Put it in quotes."
    )


def with_known_variables(value: Any) -> Any:
    for variable in re.findall(r"\$\{?(\w+)", str(value)):
        if variable not in os.environ:
            raise ValueError(f"the variable ${variable} is not set.")
    return value


def _respelt(name: str, section: Mapping[str, Any]) -> dict[str, Any]:
    """Dask takes hyphens for underscores, and lowers the keys that come from the environment."""
    spelling = {attribute.lower(): attribute for attribute in template.CHECKS}
    if name == "template":
        return {spelling.get(key, key): value for key, value in section.items()}
    if name in ("scheduler_options", "scheduler_job"):
        return {str(key).replace("-", "_"): value for key, value in section.items()}
    prefix = f"DASK_DRMAA__{name.upper()}__"
    given = [each.removeprefix(prefix) for each in os.environ if each.startswith(prefix)]
    spelling = {key.lower(): key for key in given}
    return {spelling.get(str(key).replace("-", "_"), key): value for key, value in section.items()}


def snapshot() -> dict[str, Any]:
    """Settings that differ from Dask's defaults, which leaves a node's own for the rest."""
    return _changes(dask.config.config, dask.config.merge(*dask.config.defaults))


def _changes(current: Mapping[str, Any], usual: Mapping[str, Any]) -> dict[str, Any]:
    changes = {}
    for key, value in list(current.items()):
        before = usual.get(key)
        if isinstance(value, Mapping) and key not in ("drmaa", "tls"):
            if inner := _changes(value, before if isinstance(before, Mapping) else {}):
                changes[key] = inner
        elif value != before and str(key).replace("_", "-") not in _DRIVER_ONLY and _fits(value):
            changes[key] = copy.deepcopy(value)
    return changes


def _fits(value: object) -> bool:
    try:
        json.dumps(value)
    except (TypeError, ValueError):
        return False
    return True
