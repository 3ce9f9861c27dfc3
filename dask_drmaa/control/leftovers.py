"""Tell the user which jobs are still in the queue after a cluster has closed."""

import shlex
from collections.abc import Collection, Sequence

from ..backends.dialect import Dialect
from ..backends.keeper.ledger import Ledger
from ..utils.output import counted

_IDS_SHOWN = 10


def not_cancelled(left: Ledger, dialect: Dialect) -> str:
    """Return the warning for jobs that may still be in the queue after the close."""
    names = ", ".join(sorted(left.tag.job_names))
    lines = [
        "The batch system has not confirmed that all jobs are gone.",
        how_to_cancel(left.live, dialect) if left.live else f"Look for jobs named {names}.",
        "A background process keeps trying to cancel them for an hour.",
    ]
    return "\n".join(lines)


def how_to_cancel(job_ids: Collection[str], dialect: Dialect) -> str:
    """Return a sentence with the command that cancels the arrays of these jobs."""
    command, arrays = dialect.cancel_command, sorted(dialect.id_format.arrays(job_ids))
    # PBS must be given one array at a time.
    ids = (f"; {command} " if "[]" in "".join(arrays) else " ").join(map(shlex.quote, arrays))
    return f"To cancel the {counted(len(job_ids), 'job')}, run: {command} {ids}"


def still_ending(job_ids: Sequence[str]) -> str:
    """Return the warning for jobs that we have cancelled, and that the queue still shows."""
    ids = ", ".join([*job_ids[:_IDS_SHOWN], *(["..."] if len(job_ids) > _IDS_SHOWN else [])])
    return (
        f"The queue still shows {counted(len(job_ids), 'cancelled job')}: {ids}. A job stays there "
        "until the batch system has ended all of its processes."
    )
