"""Clients of our clusters, and the connection files with which other processes join one."""

import json
import os
import uuid
from pathlib import Path
from typing import Any

import distributed
from distributed import Security

from ..utils import atomic, output
from . import client_overrides, credentials, internals, tls

#: Clients from ``connect()`` get our warnings on this topic.
WARNING_TOPIC = "drmaa-warning"
#: Marks such a client by its name, so that its warnings can wait until it has subscribed.
NAME_SUFFIX = "drmaa.connect"
_FILE_FORMAT = 1


class Client(distributed.Client):
    """What ``connect()`` returns. Dask begins a client's id with this class's name."""

    async def _close(self, fast: bool = False) -> None:
        """Close, and stop BatchedSend's timer. It prints an error if it fires as the loop stops."""
        await super()._close(fast)
        if self.scheduler_comm is not None:
            await self.scheduler_comm.close()


def local_ids() -> set[str]:
    """Return the ids of all clients in this process."""
    return {client.id for client in list(distributed.Client._instances)}


def local_id_suffix() -> str:
    """Return the text with which Dask ends the id of each client in this process."""
    return str(uuid.uuid1(clock_seq=os.getpid()))[18:]


# Connection files


def connect(path: str | os.PathLike[str], **keywords: Any) -> distributed.Client:
    """Connect to a running cluster from another process of the same user.

    Parameters
    ----------
    path : str or path-like
        The file that the cluster wrote because it was given ``connection_file=``.
    **keywords
        Passed on to ``distributed.Client``, such as ``timeout`` or ``asynchronous``.

    Returns
    -------
    distributed.Client
        A client that also shows the cluster's warnings. Its ``wait_for_workers`` raises the cause
        if the jobs cannot start.
    """
    try:
        saved = json.loads(Path(path).expanduser().read_text())
        if (version := saved["format"]) == _FILE_FORMAT:
            address, keys = saved["address"], saved["tls"] or {}
    except FileNotFoundError:
        raise FileNotFoundError(
            f"There is no connection file {path}. A cluster deletes its file when it closes."
        ) from None
    except (KeyError, TypeError, ValueError):
        raise ValueError(f"{path} is not a dask_drmaa connection file.") from None
    if version != _FILE_FORMAT:
        raise ValueError(f"{path} has format {version!r}, which needs a newer dask_drmaa.")
    internals.check()
    tls.install()
    client_overrides.install()
    keywords["name"] = "-".join(filter(None, [keywords.get("name"), NAME_SUFFIX]))
    client = Client(address, security=credentials.of_client(keys), **keywords)
    internals.check(client)
    client.subscribe_topic(WARNING_TOPIC, lambda event: output.show_warning(event[1]))
    return client


def connection_file_content(address: str, security: Security) -> bytes:
    keys = credentials.of_role(security, "client") if credentials.uses_tls(security) else None
    return json.dumps({"format": _FILE_FORMAT, "address": address, "tls": keys}).encode()


def check_connection_file(path: Path) -> None:
    """Raise unless the file can be created. It is deleted at close, so it must be a new one."""
    if os.path.lexists(path):
        raise _taken(path)
    if not os.access(path.parent, os.W_OK):
        raise ValueError(f"Bad connection_file: cannot write to the directory {path.parent}.")


def create_connection_file(path: Path, content: bytes) -> None:
    """Write the file. Of two clusters that are given the same path, one is refused."""
    lock = path.with_name(f".{path.name}.new")
    try:
        lock.touch(0o600, exist_ok=False)
    except FileExistsError:
        raise _taken(lock) from None
    try:
        check_connection_file(path)
        atomic.write(path, content)
    finally:
        lock.unlink()


def _taken(path: Path) -> ValueError:
    return ValueError(
        f"Bad connection_file: {path} exists. If no running cluster owns it, delete it; "
        "otherwise give another path."
    )
