"""Dask's configuration: our defaults under ``drmaa:``, and the settings passed on to workers."""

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
from . import hints, options, places, registration, template

#: Dask settings that would be meaningless or harmful on a worker.
_DRIVER_ONLY = {"drmaa", "scheduler", "scheduler-address", "tls", "require-encryption"}
#: Keys whose value is text, which YAML may have turned into a different number.
_TEXT_KEYS = {"walltime", "queue", "account", "project", "job_name", "name"}
#: Keys in which ``$NAME`` expands, so that a site's file can give each user a path of their own.
_PATH_KEYS = {"log_directory", "store_directory", "connection_file", "python", "script"}

registration.register_defaults()


def parse(keywords: Mapping[str, Any]) -> tuple[options.ClusterOptions, options.JobOptions]:
    """Return the checked options of a cluster, from its keywords and the configured defaults."""
    keywords = options.expand_shortcuts(keywords)
    if not keywords.get("template"):  # None is the parameter's default, and removes nothing
        keywords.pop("template", None)
    if str(keywords.get("backend")).strip().lower() == "allocation":
        # The configured sizes are for submitted jobs.
        keywords = {**dict.fromkeys(["n_workers", "processes", *places.GRANTED]), **keywords}
    combined = combine(keywords)
    cluster_options, job_options = options.parse(combined)
    return replace(cluster_options, warnings=tuple(hints.warnings(combined))), job_options


def combine(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Lay ``keywords`` over the configured defaults. Dicts are merged, other values replaced."""
    with checks.also_reporting(options.CHECKS, keywords, hints.advice()):
        configured = read_section("drmaa", _read_default)
    combined = {name: value for name, value in configured.items() if value is not None}
    for name, value in keywords.items():
        if isinstance(value, Mapping) and isinstance(combined.get(name), Mapping):
            value = {**combined[name], **value}
        combined[name] = value
    return combined


def section(path: str) -> Mapping[str, Any]:
    """Return a section of Dask's configuration, which is empty if it is missing."""
    found = dask.config.get(path, None) or {}
    if not isinstance(found, Mapping):
        raise ValueError(f"In Dask's configuration, {path} must hold keys, not {found!r}.")
    return found


def read_section(path: str, read: Callable[[str, Any], Any]) -> dict[str, Any]:
    """Return a section as keywords, with each value passed through ``read(name, value)``.

    All mistakes are raised as one error, which names their keys.
    """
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


def _read_default(name: str, value: Any) -> Any:
    """Check one value under ``drmaa:``, and return it as a user would give the keyword.

    A value that is the registered default counts as not set.
    """
    if value is None or repr(value) == repr(registration.DEFAULTS.get(name.replace("_", "-"))):
        return None
    value = _as_written(name, value)
    checks.apply(options.CHECKS, {name: value})
    if name == "template":
        template.checked(value)
    return value


def _as_written(name: str, value: Any) -> Any:
    """Undo what YAML and Dask have made of the user's text, or raise if that cannot be done."""
    if name not in options.CHECKS:
        hint = hints.advice().get(name) or suggestion(name, options.CHECKS)
        raise ValueError(f"there is no such key; {hint}")
    if isinstance(value, Mapping):
        value = _restore_keys(name, value)
    if name == "scheduler_job" and isinstance(value, Mapping):
        return checks.apply({key: partial(_as_written, key) for key in value}, value)
    if name == "env" and isinstance(value, Mapping):
        return {key: _restore_text(f"env__{key}", text, float) for key, text in value.items()}
    if name in _PATH_KEYS:
        return dask.config.expand_environment_variables(require_variables(value))
    return _restore_text(name, value, int, float) if name in _TEXT_KEYS else value


def _restore_text(name: str, value: Any, *number_types: type) -> Any:
    """Return the text behind a value that was read as one of ``number_types``.

    Only an environment variable still has that text, so a number from a file raises.
    """
    if type(value) not in number_types:
        return value
    text = os.environ.get(f"DASK_DRMAA__{name.upper()}")
    if text is not None and dask.config.interpret_value(text) == value:
        return text
    raise ValueError(bare_number_advice(value))


def bare_number_advice(value: float) -> str:
    """Return the message for an unquoted number in a place where text is meant."""
    return (
        f"{value} is a bare number, which may not be what you wrote: YAML reads 10:00:00 as "
        "36000, 0123 as 83 and 3.10 as 3.1. Put it in quotes."
    )


def require_variables(value: Any) -> Any:
    """Return ``value``, or raise if it names an environment variable that is not set."""
    for variable in re.findall(r"\$\{?(\w+)", str(value)):
        if variable not in os.environ:
            raise ValueError(f"the variable ${variable} is not set.")
    return value


def _restore_keys(name: str, section: Mapping[str, Any]) -> dict[str, Any]:
    """Return a nested section with its keys spelt as the user meant them.

    Dask treats hyphens as underscores, and lowers the case of keys from environment variables.
    """
    spelling = {attribute.lower(): attribute for attribute in template.CHECKS}
    if name == "template":
        return {spelling.get(key, key): value for key, value in section.items()}
    if name in ("scheduler_options", "scheduler_job"):
        return {str(key).replace("-", "_"): value for key, value in section.items()}
    prefix = f"DASK_DRMAA__{name.upper()}__"
    given = [key.removeprefix(prefix) for key in os.environ if key.startswith(prefix)]
    spelling = {key.lower(): key for key in given}
    return {spelling.get(str(key).replace("-", "_"), key): value for key, value in section.items()}


def snapshot() -> dict[str, Any]:
    """Return the Dask settings to pass on to a job: those that differ from Dask's defaults.

    For all other settings, the configuration on the node applies.
    """
    return _changed_settings(dask.config.config, dask.config.merge(*dask.config.defaults))


def _changed_settings(current: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    changes = {}
    for key, value in list(current.items()):
        default = defaults.get(key)
        if isinstance(value, Mapping) and key not in ("drmaa", "tls"):
            if inner := _changed_settings(value, default if isinstance(default, Mapping) else {}):
                changes[key] = inner
        elif value != default and _can_pass_on(key, value):
            changes[key] = copy.deepcopy(value)
    return changes


def _can_pass_on(key: str, value: object) -> bool:
    """Return whether a setting suits a worker, and can be written as JSON."""
    try:
        json.dumps(value)
    except (TypeError, ValueError):
        return False
    return str(key).replace("_", "-") not in _DRIVER_ONLY
