"""Start a command on a job's nodes with the batch system's own launcher, such as srun.

A launcher is written as lines of bash, because Python may exist only after the prologue, or inside
a container. The command is in the array ``drmaa_command``, and gets the node's number as its last
argument.
"""

import shlex
from collections.abc import Sequence
from typing import ClassVar


class Launcher:
    """A launcher that is called once for each node, and what a script can learn on that node."""

    program: ClassVar[str] = ""
    #: Where the program is if the job's PATH lacks it, as a word of bash.
    directory: ClassVar[str] = ""
    #: A command that prints the job's hosts, one on each line. The job script runs on the first.
    hosts: ClassVar[str] = ""
    #: What to put before a command to run it on ``$drmaa_host``.
    prefix: ClassVar[str] = ""
    #: Whether the command gets the caller's variables, or only those that the job began with.
    passes_environment: ClassVar[bool] = False
    #: The variable that holds the node's number, if the launcher cannot pass that as an argument.
    node_number_variable: ClassVar[str] = ""
    #: The variable that holds the batch system's name for the node, if that may not be the host's.
    node_name_variable: ClassVar[str] = ""
    #: The variable that holds the number of slots, if the job's ulimits are multiplied by that.
    slots_variable: ClassVar[str] = ""
    #: Matches the launcher's own report that nodes have ended. Its group is a list such as 1-2,4.
    nodes_ended: ClassVar[str] = "(?!)"
    #: Lines with which a node's script undoes what the launcher has changed for its tasks.
    node_opening: ClassVar[tuple[str, ...]] = ()

    def on_this_node(self, python: Sequence[str], is_launched: bool) -> str:
        """Return the user's ``python`` as bash. A launcher in it must start only one copy.

        ``is_launched`` says that our own launcher has started the script that runs it.
        """
        return shlex.join(python)

    def find_hosts(self) -> list[str]:
        """Return lines that put the job's hosts in the array ``drmaa_hosts``."""
        path = [f"PATH=$PATH:{self.directory}"] if self.directory else []
        return [*path, f"mapfile -t drmaa_hosts < <({self.hosts})"]

    def on_every_node(self, log_ending: str) -> list[str]:
        """Return lines that start the command on each of ``drmaa_hosts``, in the background.

        ``log_ending`` is a command that logs the end of node ``$drmaa_node``. Each launcher runs
        under setsid, so that it gets none of the job's signals.
        """
        return [
            'for drmaa_node in "${!drmaa_hosts[@]}"; do (',
            "    trap : INT TERM USR1 USR2",
            "    drmaa_host=${drmaa_hosts[drmaa_node]}",
            f"    {self.command('setsid ')} $drmaa_node < /dev/null",
            f"    drmaa_status=$?; {log_ending}; exit $drmaa_status",
            ") & done",
        ]

    def on_one_node(self, host: str, gpus: int, job_id: str, component: int | None) -> list[str]:
        """Return lines that start the command on one node of an allocation, in the background."""
        return [
            *self.find_hosts(),
            f"drmaa_host={shlex.quote(host)}",
            f"(trap '' USR2; trap : TERM; {self.command()} 0 < /dev/null) &",
        ]

    def command(self, wrapper: str = "") -> str:
        """Return bash that runs the command on ``$drmaa_host``, the launcher under ``wrapper``."""
        return f'{wrapper}{self.prefix} "${{drmaa_command[@]}}"'
