"""Dask's configuration: our defaults under ``drmaa:``, and what is passed on to workers."""

from __future__ import annotations

import copy
import json
import os
from collections.abc import Mapping
from typing import Any

import dask.config
from distributed import Security

from . import checks, credentials, options, template
from .errors import suggestion

#: Meaningless or harmful on a worker.
_DRIVER_ONLY = {"drmaa", "scheduler", "scheduler-address", "tls", "require-encryption"}


def combine(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """``keywords`` over the configured defaults. Dicts are merged, and other values replaced."""
    combined = _defaults()
    for name, value in keywords.items():
        if isinstance(value, Mapping) and isinstance(combined.get(name), Mapping):
            value = {**combined[name], **value}
        combined[name] = value
    return combined


def _defaults() -> dict[str, Any]:
    """Keywords from the ``drmaa:`` section. An error names the key."""
    section = dask.config.get("drmaa", None) or {}
    if not isinstance(section, Mapping):
        raise ValueError(f"In Dask's configuration, drmaa must hold keys, not {section!r}.")
    keywords = {}
    for key, value in section.items():
        name = str(key).replace("-", "_")
        where = f"In Dask's configuration, drmaa.{key}"
        if name not in options.CHECKS:
            raise ValueError(f"{where} is unknown. {suggestion(name, options.CHECKS)}")
        if name == "walltime" and isinstance(value, int | float):
            raise ValueError(
                f"{where} is the bare number {value}. YAML makes a number of an unquoted 10:00:00; "
                'write "10:00:00" in quotes, or 10h.'
            )
        if isinstance(value, Mapping):
            value = _respelt(name, value)
        try:
            checks.apply(options.CHECKS, {name: value})
            if name == "template":
                template.checked(value or {})
        except (TypeError, ValueError) as error:
            raise ValueError(f"{where}: {error}") from None
        keywords[name] = value
    return keywords


def _respelt(name: str, section: Mapping[str, Any]) -> dict[str, Any]:
    """Dask takes hyphens for underscores, and lowers the keys that come from the environment."""
    spelling = {attribute.lower(): attribute for attribute in template.CHECKS}
    if name == "template":
        return {spelling.get(key, key): value for key, value in section.items()}
    if name == "scheduler_options":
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


def for_workers(security: Security) -> dict[str, Any]:
    """The worker's credentials as configuration. Tasks that start a client use them too."""
    mine = credentials.of_role(security, "worker")
    pair = {"cert": mine["cert"], "key": mine["key"]}
    tls = {
        "ca-file": mine["ca_file"],
        "ciphers": security.get_tls_config_for_role("worker")["ciphers"],
        "worker": pair,
        "client": pair,
    }
    return {
        "distributed": {"comm": {"tls": tls, "require-encryption": security.require_encryption}}
    }
