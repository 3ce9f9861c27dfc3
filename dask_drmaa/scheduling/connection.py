"""Connection files, with which another process of the same user joins a cluster."""

import json
import os
from pathlib import Path
from typing import Any

import distributed
from distributed import Security

from .. import notices, tls
from . import credentials, news, waits

_FORMAT = 1


def content(address: str, security: Security) -> bytes:
    keys = credentials.of_role(security, "client") if credentials.uses_tls(security) else None
    return json.dumps({"format": _FORMAT, "address": address, "tls": keys}).encode()


def check_free(path: Path) -> None:
    """The file is deleted at close, so it must not be one that holds anything else."""
    if os.path.lexists(path):
        raise _taken(path)
    if not os.access(path.parent, os.W_OK):
        raise ValueError(f"Bad connection_file: cannot write to the folder {path.parent}.")


def create(path: Path, content: bytes) -> None:
    """At no moment is the file incomplete or open to others. Of two clusters, one is refused."""
    draft = path.with_name(f".{path.name}.new")  # making this is also the lock
    try:
        draft.touch(0o600, exist_ok=False)
    except FileExistsError:
        raise _taken(draft) from None
    try:
        check_free(path)
        draft.write_bytes(content)
        draft.rename(path)
    except BaseException:
        draft.unlink()
        raise


def _taken(path: Path) -> ValueError:
    return ValueError(
        f"Bad connection_file: {path} exists. If no running cluster owns it, delete it; "
        "otherwise give another path."
    )


class Client(distributed.Client):
    """Dask's leaves its sender's timer set, which prints an error if it goes off as the loop stops.

    The name is the same because it begins the client's id.
    """

    async def _close(self, fast: bool = False) -> None:
        await super()._close(fast)
        if self.scheduler_comm is not None:
            await self.scheduler_comm.close()


def connect(path: str | os.PathLike[str], **keywords: Any) -> distributed.Client:
    """A client of the cluster that wrote this connection file. Keywords go to ``Client``."""
    try:
        saved = json.loads(Path(path).expanduser().read_text())
        if (version := saved["format"]) == _FORMAT:
            address, keys = saved["address"], saved["tls"] or {}
    except FileNotFoundError:
        raise FileNotFoundError(
            f"There is no connection file {path}. A cluster deletes its file when it closes."
        ) from None
    except (KeyError, TypeError, ValueError):
        raise ValueError(f"{path} is not a dask_drmaa connection file.") from None
    if version != _FORMAT:
        raise ValueError(f"{path} has format {version!r}, which needs a newer dask_drmaa.")
    tls.install()
    waits.extend_clients()
    keywords["name"] = "-".join(filter(None, [keywords.get("name"), news.NAME]))
    client = Client(address, security=credentials.of_client(keys), **keywords)
    client.subscribe_topic(news.TOPIC, lambda event: notices.show(event[1]))
    return client
