"""What is left of dask-jobqueue's Job classes: the commands that submit and cancel a job."""

import weakref
from typing import Any, ClassVar

from .. import DRMAACluster
from ..backends import registry
from ..utils import checks

#: The template attribute for each attribute of a Job class.
_COMMANDS = {"submit_command": "submitCommand", "cancel_command": "cancelCommand"}
#: We need no ``job_id_regexp``, because a job whose id cannot be read is found by its tag.
_HARMLESS = ("config_name", "job_id_regexp")
_ADVICE = (
    "A Job class here has only submit_command, cancel_command and config_name. Give a site's "
    "options in job_extra_directives= and job_script_prologue=, or your own worker in script=."
)
#: The Job class of each cluster in this process.
clusters: "weakref.WeakKeyDictionary[DRMAACluster, type[Job]]" = weakref.WeakKeyDictionary()


class _JobClass(type):
    """Passes a changed command on to the clusters that are running, and refuses other changes."""

    def __setattr__(cls, name: str, value: Any) -> None:
        _check(name, value)
        super().__setattr__(name, value)
        for cluster, job_class in list(clusters.items()):
            if name in _COMMANDS and issubclass(job_class, cls):
                cluster.template.pop(_COMMANDS[name], None)
                cluster.template.update(template_of(job_class))


class Job(metaclass=_JobClass):
    """Names the commands that submit and cancel jobs. Set them on the class, or in a subclass."""

    submit_command: ClassVar[str]
    cancel_command: ClassVar[str]
    #: The section under ``jobqueue:`` in Dask's configuration.
    config_name: ClassVar[str]

    def __init__(self, *_: object, **__: object) -> None:
        raise TypeError(f"{_ADVICE} To see a job's script, call cluster.job_script().")


def _check(name: str, value: Any) -> None:
    if name in _COMMANDS:
        checks.apply_one(name, value, checks.command)
    elif name not in _HARMLESS and (callable(value) or not name.startswith("__")):
        raise TypeError(f"{name} would have no effect. {_ADVICE}")


def check_class(job_class: Any, base: type[Job]) -> None:
    """Raise unless this is ``base``, or a subclass that changes only what has an effect here."""
    if not (isinstance(job_class, type) and issubclass(job_class, base)):
        raise TypeError(
            f"job_cls must be a subclass of {base.__module__}.{base.__name__}. {_ADVICE}"
        )
    for parent in job_class.__mro__[: job_class.__mro__.index(base)]:
        for name, value in vars(parent).items():
            _check(name, value)


def template_of(job_class: type[Job]) -> dict[str, str]:
    """Return template attributes for those of the class's commands that are not the usual ones."""
    usual = {getattr(it, name, "") for it in registry.DIALECTS.values() for name in _COMMANDS}
    commands = {attribute: getattr(job_class, name) for name, attribute in _COMMANDS.items()}
    return {attribute: command for attribute, command in commands.items() if command not in usual}
