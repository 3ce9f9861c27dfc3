"""Tell the user which jobs are still in the queue after a cluster has closed."""

import shlex
from collections.abc import Sequence

from ..backends.dialect import Dialect
from ..backends.keeper.ledger import Ledger
from ..utils.output import counted

_IDS_SHOWN = 10


def not_cancelled(left: Ledger, dialect: Dialect) -> str:
    """Return the warning for jobs that may still be in the queue after the close."""
    cancel_command = dialect.cancel_command
    lines = ["The batch system has not confirmed that all jobs are gone."]
    if arrays := sorted(
        {shlex.quote(dialect.id_format.parse(job_id).array) for job_id in left.live}
    ):
        # PBS must be given one array at a time.
        ids = (f"; {cancel_command} " if "[]" in "".join(arrays) else " ").join(arrays)
        lines += [f"To cancel the {counted(len(left.live), 'job')}, run: {cancel_command} {ids}"]
    else:
        lines += [f"Look for jobs named {', '.join(sorted(left.tag.job_names))}."]
    return "\n".join([*lines, "A background process keeps trying to cancel them for an hour."])


def still_ending(job_ids: Sequence[str]) -> str:
    """Return the warning for jobs that we have cancelled, and that the queue still shows."""
    ids = ", ".join([*job_ids[:_IDS_SHOWN], *(["..."] if len(job_ids) > _IDS_SHOWN else [])])
    return (
        f"The queue still shows {counted(len(job_ids), 'cancelled job')}: {ids}. A job stays there "
        "until the batch system has ended all of its processes."
    )
