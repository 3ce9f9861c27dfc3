"""Write the script of a job that uses a launcher, which starts the usual script on each node."""

import os
import re
import shutil
from collections.abc import Mapping
from shlex import quote

from .. import causes
from ..backends import registry
from ..backends.launchers import Launcher
from ..config.places import Place
from ..state.jobs import PLACEHOLDER
from . import logs, script

#: The first node's shell writes its process id here. It shares a host with the job's shell.
_PID_FILE = '"$drmaa_private/$DRMAA_JOB_ID.$HOSTNAME"'
#: Variables that describe a host or a shell on any batch system, and so are not for other nodes.
_NOT_FOR_NODES = (
    r"(DRMAA|BASH)_.*|CUDA_VISIBLE_DEVICES|HOST(NAME)?|TMP(DIR)?|(OLD)?PWD|SHLVL|SHELLOPTS"
    r"|BASHOPTS|_"
)


def environment() -> bytes:
    """Return this process's variables as lines of bash, for a launcher that does not pass them."""
    of_systems = [system.variables.not_for_nodes for system in registry.loaded_systems()]
    excluded = re.compile("|".join([_NOT_FOR_NODES, *of_systems]))
    names = [name for name in os.environ if name.isidentifier() and not excluded.fullmatch(name)]
    return os.fsencode("".join(f"export {name}={quote(os.environ[name])}\n" for name in names))


def node_opening(
    launcher: Launcher, private: str, paths: Mapping[int, str], place: Place | None, variables: str
) -> list[str]:
    """Return the start of a node's script, which opens its logs and reads any file of variables."""
    variable = launcher.node_number_variable
    number = f"${{2-${variable}}}" if variable else "$2"
    lines = [
        "#!/bin/bash",
        f'export DRMAA_JOB_ID="$1" DRMAA_NODE="{number}" DRMAA_JOB_START=$(date +%s)',
        f"drmaa_private={quote(private)}",
        *script.open_logs(paths, ""),
    ]
    if variables:
        lines += [f'. "$drmaa_private/{variables}"']
    if not place:
        lines += [f'[ "$DRMAA_NODE" != 0 ] || echo $$ > {_PID_FILE}']
    elif place.gpus_of_node:
        usual = ",".join(map(str, range(place.gpus_of_node)))
        own = ",".join(f"${{drmaa_gpus[{position}]}}" for position in place.gpus)
        lines += [
            f'IFS=, read -ra drmaa_gpus <<< "${{CUDA_VISIBLE_DEVICES:-{usual}}}"',
            f"export CUDA_VISIBLE_DEVICES={own}; unset drmaa_gpus",
        ]
    return lines


def on_every_node(launcher: Launcher, nodes: int, node_script: str, log: str) -> list[str]:
    """Return the lines that run ``node_script`` on all nodes of the job, and wait for them."""
    start = [
        logs.NODES.echo(hosts="${drmaa_hosts[*]}"),
        *launcher.on_every_node(logs.NODE_ENDED.echo(number="$drmaa_node")),
    ]
    here = shutil.which(launcher.program)  # the nodes are likely to have it in the same place
    granted = "The job has ${#drmaa_hosts[@]} node(s), and not nodes=$drmaa_nodes. See its request."
    return [
        f"drmaa_nodes={nodes}",
        *([f"PATH=$PATH:{quote(os.path.dirname(here))}"] if here else []),
        *launcher.find_hosts(),
        '[ "${#drmaa_hosts[@]}" = "$drmaa_nodes" ] || {',
        f"    {logs.echo_cause(causes.Cause(causes.Kind.START_FAILED, granted))}",
        "    drmaa_ended 1; exit 1",
        "}",
        "# A signal may reach only this shell. The first node then has all workers hand over.",
        "drmaa_pass() {",
        f"    read -r drmaa_pid < {_PID_FILE} &&",
        '        grep -qF "$drmaa_private" /proc/$drmaa_pid/cmdline && kill -$1 $drmaa_pid',
        "} 2>/dev/null",
        f'for drmaa_name in {script.SIGNALS}; do trap "drmaa_pass $drmaa_name" $drmaa_name; done',
        *_run(node_script, start, log),
        f"rm -f {_PID_FILE}",
        'exit "$drmaa_status"',
    ]


def on_one_node(place: Place, node_script: str, log: str) -> list[str]:
    """Return the lines that run ``node_script`` on one node of an allocation, and wait for it."""
    start = place.launcher.on_one_node(place.host, place.gpus_of_node, place.allocation_id)
    return [f"trap : {script.SIGNALS}", *_run(node_script, start, log), 'exit "$drmaa_status"']


def _run(node_script: str, start: list[str], log: str) -> list[str]:
    """Return the lines that ``start`` the nodes, and set ``drmaa_status`` to their highest."""
    paths = script.with_id(log.replace(f"{PLACEHOLDER}node", f"{PLACEHOLDER}any"))
    return [
        f'drmaa_command=(/bin/bash "$drmaa_private/{node_script}" "$DRMAA_JOB_ID")',
        *start,
        script.WAIT,
        "until wait; do :; done",
        "# Not every launcher reports that a node has failed.",
        f"drmaa_statuses=$(tail -qn 5 {paths} 2>/dev/null |",
        f"    {logs.EXITED.sed()})",
        "drmaa_status=$(printf '%s\\n' $drmaa_status $drmaa_statuses | sort -n | tail -n 1)",
        "drmaa_ended $drmaa_status",
    ]
