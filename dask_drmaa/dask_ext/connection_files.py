"""Connection files, which give other processes a cluster's address and a client's key.

Each cluster that uses TLS publishes one in its owner's home directory, where our comm backend finds
it by the port. ``connection_file=`` writes a second one, for ``connect()``.
"""

import contextlib
import json
import os
import socket
from collections.abc import Iterator
from pathlib import Path

from distributed import Security
from distributed.comm.addressing import parse_host_port

from ..errors import newer_format
from ..utils import atomic, permissions
from . import credentials
from .credentials import Keys

#: The scheme of our comm backend. In a file the scheme is ``tls``, which any Dask can connect to.
SCHEME = "drmaa"
_FORMAT = 1
#: The ports and keys of the clusters that this process runs or is attached to.
_own_clusters: list[tuple[int, Keys]] = []


def content(address: str, security: Security) -> bytes:
    keys = credentials.of_role(security, "client") if credentials.uses_tls(security) else None
    address = address.replace(f"{SCHEME}://", "tls://")
    return json.dumps({"format": _FORMAT, "address": address, "tls": keys}).encode()


def read(path: str | os.PathLike[str]) -> tuple[str, Keys]:
    """Return the scheduler's address, and the keys. They are empty without TLS."""
    try:
        saved = json.loads(Path(path).expanduser().read_text())
        if (version := saved["format"]) == _FORMAT:
            return saved["address"].replace("tls://", f"{SCHEME}://"), dict(saved["tls"] or {})
    except FileNotFoundError:
        raise FileNotFoundError(
            f"There is no connection file {path}. A cluster deletes its file when it closes."
        ) from None
    except (AttributeError, KeyError, TypeError, ValueError):
        raise ValueError(f"{path} is not a dask_drmaa connection file.") from None
    raise newer_format(path, version)


# The file that the user names


def check_path(path: Path) -> None:
    """Raise unless the file can be created. It is deleted at close, so it must be a new one."""
    if os.path.lexists(path):
        raise _taken(path)
    if not os.access(path.parent, os.W_OK):
        raise ValueError(f"Bad connection_file: cannot write to the directory {path.parent}.")


def create(path: Path, content: bytes) -> None:
    """Write the file. Of two clusters that are given the same path, one is refused."""
    lock = path.with_name(f".{path.name}.new")
    try:
        lock.touch(0o600, exist_ok=False)
    except FileExistsError:
        raise _taken(lock) from None
    try:
        check_path(path)
        atomic.write(path, content)
    finally:
        lock.unlink()


def _taken(path: Path) -> ValueError:
    return ValueError(
        f"Bad connection_file: {path} exists. If no running cluster owns it, delete it; "
        "otherwise give another path."
    )


# The files that are found by a scheduler's address


def published_name(address: str, token: str) -> str:
    """Return the name of the file for a cluster whose scheduler listens on this host.

    ``token`` is the cluster's id, and no secret.
    """
    host, port = parse_host_port(address)
    return f"{port}@{socket.gethostname()}@{host}@{token}.json"


def publish(path: Path, content: bytes) -> None:
    """Write the file, and delete any that a dead cluster has left for the same address."""
    permissions.make_private_directory(path.parent)
    for stale in path.parent.glob(f"{path.name.rpartition('@')[0]}@*"):
        stale.unlink(missing_ok=True)
    atomic.write(path, content)


def published_by(token: str) -> dict[str, str]:
    """Return the paths and contents of the files that the cluster with this token has published."""
    paths = permissions.key_directory().glob(f"*@{token}.json")
    return {str(path): path.read_text() for path in paths}


@contextlib.contextmanager
def published_in_process(address: str, security: Security) -> Iterator[None]:
    """Let this process find a cluster's key, even if the home directory could not take it."""
    entry = parse_host_port(address)[1], credentials.of_role(security, "client")
    _own_clusters.append(entry)
    try:
        yield
    finally:
        _own_clusters.remove(entry)


def find_keys(address: str) -> list[Keys]:
    """Return the keys of this user's clusters on that address's port, the most likely first.

    A host has many names, so only the TLS handshake can tell which key is the right one.
    """
    host, port = parse_host_port(address)
    host = socket.gethostname() if host in ("localhost", "127.0.0.1") else host
    found = [keys for own_port, keys in reversed(_own_clusters) if own_port == port]
    with contextlib.suppress(OSError):
        # Listing the directory makes NFS look for new files.
        paths = permissions.key_directory().glob(f"{port}@*.json")
        for path in sorted(paths, key=lambda path: host not in path.stem.split("@")):
            with contextlib.suppress(OSError, ValueError):  # its cluster has just closed
                if (keys := read(path)[1]) and keys not in found:
                    found.append(keys)
    return found


def require_keys(address: str) -> Keys:
    """Return the most likely keys for a scheduler's address, or raise if there are none."""
    if found := find_keys(address):
        return found[0]
    raise PermissionError(refusal(address))


def refusal(address: str) -> str:
    """Return what to tell someone who has no key for the cluster at ``address``."""
    return (
        f"Permission denied: only the user who started the cluster at {SCHEME}://{address} can "
        f"connect to it, and {permissions.key_directory()} has no key for it. If the cluster is "
        "yours but runs with another home directory, start it with connection_file=, and use "
        "dask_drmaa.connect()."
    )
