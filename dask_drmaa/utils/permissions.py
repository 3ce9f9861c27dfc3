"""Keep directories for their owner alone, and share them with the users and groups named."""

import contextlib
import grp
import os
import pwd
import subprocess
from collections.abc import Iterable
from pathlib import Path


def cache_directory() -> Path:
    """Return our directory in the user's home.

    It does not follow XDG_CACHE_HOME, which may differ between hosts and between processes.
    """
    return Path.home() / ".cache/dask-drmaa"


def key_directory() -> Path:
    """Return where the user's clusters publish their keys."""
    return cache_directory() / "keys"


def make_private_directory(path: Path) -> list[Path]:
    """Create a directory and its missing parents, for the owner alone. Return the new ones."""
    missing = [each for each in (*reversed(path.parents), path) if not each.exists()]
    for each in missing or [path]:  # this raises if a file has that name
        each.mkdir(0o700, exist_ok=True)
    return missing


def mode_of_files_in(directory: Path) -> int:
    """Return the mode for a file that should be as widely readable as its directory."""
    return directory.stat().st_mode & 0o666


def _acl_entry(name: str) -> str:
    """Return how an ACL names a user, or a group that is written as ``@group``."""
    try:
        if name.startswith("@"):
            return f"group:{grp.getgrnam(name[1:]).gr_gid}"
        return f"user:{pwd.getpwnam(name).pw_uid}"
    except (KeyError, ValueError):
        if name.startswith("@"):
            raise ValueError(f"this host has no group named {name[1:]!r}") from None
        advice = 'Give a list of names, as in ["ann", "@group"]'
        raise ValueError(f"this host has no user named {name!r}. {advice}") from None


def check_names(names: Iterable[str]) -> None:
    """Raise ``ValueError`` unless each name is a user's, or a group's after an ``@``."""
    for name in names:
        _acl_entry(name)


def is_among(user: int, names: Iterable[str]) -> bool:
    """Return whether the user with that id is named, or is a member of a named group."""
    entries = {f"user:{user}"}
    with contextlib.suppress(KeyError):  # a user without an account has no groups
        account = pwd.getpwuid(user)
        entries.update(f"group:{it}" for it in os.getgrouplist(account.pw_name, account.pw_gid))
    with contextlib.suppress(ValueError):  # an account has been deleted since the start
        return any(_acl_entry(name) in entries for name in names)
    return False


def share(directory: Path, names: Iterable[str], is_new: bool = False) -> None:
    """Let these users and groups read a directory. Raise ``OSError`` if that cannot be done.

    Unlike ``chgrp``, an ACL can name a group that the owner is not in, such as a help desk.
    A directory that ``is_new`` loses any inherited ACL, and passes this one on to its files.
    """
    entries = [f"{_acl_entry(name)}:rX" for name in names]
    if is_new:
        entries += ["user::rwx", "group::-", "other::-"]
        entries += [f"default:{entry}" for entry in entries]
    action = "--set" if is_new else "--modify"
    command = ["setfacl", action, ",".join(entries), "--", str(directory)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise OSError(done.stderr.strip())


def closed_parent(path: Path) -> Path | None:
    """Return the first directory above ``path`` that only its owner can pass through."""
    return next((it for it in reversed(path.parents) if not it.stat().st_mode & 0o011), None)
