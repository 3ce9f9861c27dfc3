"""Register our defaults with Dask's configuration. This must not import distributed."""

from collections.abc import Mapping
from importlib import resources
from typing import Any

import dask.config
import yaml

DEFAULTS: Mapping[str, Any] = yaml.safe_load(
    resources.files("dask_drmaa").joinpath("drmaa.yaml").read_text()
)["drmaa"]


def register_defaults() -> None:
    """Add the defaults, unless they would replace a mistaken ``drmaa:`` that must be reported."""
    if isinstance(dask.config.get("drmaa", None) or {}, Mapping):
        dask.config.update_defaults({"drmaa": DEFAULTS})
