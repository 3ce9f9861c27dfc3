"""Clients of our clusters: ``connect()``, and the ids of this process's own."""

import os
import uuid
from typing import Any

import distributed

from . import client_overrides, connection_files, credentials, internals


def local_ids() -> set[str]:
    """Return the ids of all clients in this process."""
    return {client.id for client in list(distributed.Client._instances)}


def local_id_suffix() -> str:
    """Return the text with which Dask ends the id of each client in this process."""
    return str(uuid.uuid1(clock_seq=os.getpid()))[18:]


def connect(path: str | os.PathLike[str], **keywords: Any) -> distributed.Client:
    """Connect to a running cluster with a connection file.

    Where the cluster's owner has the same home directory, ``distributed.Client(address)`` does too.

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
    address, keys = connection_files.read(path)
    internals.check()
    client_overrides.install()
    client = distributed.Client(address, security=credentials.of_client(keys), **keywords)
    internals.check(client)
    return client
