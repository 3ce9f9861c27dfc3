"""Write a file so that no reader ever sees it half written."""

import os
import tempfile
from pathlib import Path


def write(path: Path, content: bytes, mode: int = 0o600, durable: bool = False) -> None:
    """Create or replace ``path``. The file is never open to more users than ``mode`` allows.

    With ``durable``, the content is on disk before it has that name, so it survives a power cut.
    """
    descriptor, draft = tempfile.mkstemp(prefix=".", dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.chmod(draft, mode)
            if durable:
                os.fsync(descriptor)
        os.replace(draft, path)
    except BaseException:
        Path(draft).unlink(missing_ok=True)
        raise
