"""Write the job script, as lines of bash.

The user's text (variables, paths, arguments) goes into this script, quoted. None of it goes into
the submission, where batch systems would mangle it.
"""

import os
import re
import shlex
import shutil
from collections.abc import Mapping, Sequence
from shlex import quote

from .. import causes
from ..backends import registry
from ..backends.dialect import Dialect
from ..backends.launchers import Launcher
from ..config import worker_args
from ..config.job import JobSpec
from ..config.places import Place
from ..state.jobs import PLACEHOLDER
from ..utils import signals
from . import logs
from .files import ADDRESS, CLOSING, ClusterFiles

#: The signals that tell a job to hand over, as bash's ``trap`` takes them.
SIGNALS = " ".join(signal.name.removeprefix("SIG") for signal in signals.SIGNALS)
_AS_LOGIN_SHELL = 'shopt -q login_shell || exec /bin/bash --login "$0" "$@"'
#: Waits for the last background command. The loop is there because a trapped signal ends a wait.
WAIT = "while wait $!; drmaa_status=$?; kill -0 $! 2>/dev/null; do :; done"
#: Code for ``python -c`` that runs a package's ``main``.
#: With ``python -m``, any file in the working directory would come before Python's own modules.
MAIN = (
    "import sys; sys.path.sort(key=lambda directory: not directory); "
    "from dask_drmaa.{}.main import main; sys.exit(main())"
)


def heading(job_id: str, private: str | None) -> list[str]:
    """Return the script's first lines. ``job_id`` is as bash in the job spells it.

    ``private`` is None if the job starts in a directory that holds copies of its files.
    """
    return [
        "#!/bin/bash",
        f'export DRMAA_JOB_ID="{job_id}" DRMAA_NODE=0 DRMAA_JOB_START=$(date +%s)',
        f"drmaa_private={quote(private) if private else '$PWD'}",
        # Grid Engine can be slow to kill a job that is cancelled just as it starts.
        f'[ ! -e "$drmaa_private/{CLOSING}" ] || exit 0',
    ]


def whole(spec: JobSpec, launcher: Launcher, opening: list[str], rest: list[str]) -> str:
    """Assemble a script. ``opening`` holds the lines up to the point where the logs are open.

    Code on the node reads DRMAA_HOST and DRMAA_SLOTS, and none of the batch system's variables.
    """
    host, slots = (
        f"${{{variable}-}}" if variable else ""
        for variable in (launcher.node_name_variable, launcher.slots_variable)
    )
    lines = [
        *opening,
        *([_AS_LOGIN_SHELL] if spec.login_shell else []),
        f"export DRMAA_HOST={host} DRMAA_SLOTS={slots}",
        logs.STARTED.echo(job="$DRMAA_JOB_ID", host="${DRMAA_HOST:-$HOSTNAME}"),
        f"drmaa_ended() {{ {logs.EXITED.echo(job='$DRMAA_JOB_ID', status='$1')}; }}",
        *rest,
    ]
    return "\n".join(lines) + "\n"


def body(spec: JobSpec, shares_directories: bool, run: list[str]) -> list[str]:
    """Return the lines that prepare a node, ``run`` and clean up. ``run`` sets ``drmaa_status``."""
    enter = f"cd -- {quote(spec.attributes['workingDirectory'])}"
    return [
        'export PATH TMPDIR="${TMPDIR:-/tmp}"',
        "# Under a limit on address space, each thread would otherwise reserve much of it.",
        '[ "$(ulimit -v)" = unlimited ] || { ulimit -Ss 8192; export MALLOC_ARENA_MAX=2; }',
        *(f"export {name}={quote(value)}" for name, value in spec.env.items()),
        *(['mapfile -t -O 1 drmaa_lines < "$0"'] if spec.job_script_prologue else []),
        f"{enter} || {{ drmaa_ended 1; exit 1; }}"
        if shares_directories
        else f"{enter} 2>/dev/null",
        *_prologue(spec.job_script_prologue),
        f"drmaa_scratch={_expanding(spec.local_directory)}",
        'drmaa_made=$(umask 077; mkdir -p -- "$drmaa_scratch" 2>&1 &&',
        '    mktemp -d -- "$drmaa_scratch/dask-XXXXXX" 2>&1) || {',
        f"    {logs.echo_cause(causes.scratch_full('$drmaa_scratch', '$drmaa_made'))}",
        "    drmaa_ended 1; exit 1",
        "}",
        "drmaa_scratch=$drmaa_made",
        """trap 'drmaa_ended $?; rm -rf -- "$drmaa_scratch"; eval "${drmaa_on_exit-}"' EXIT""",
        *run,
        *spec.job_script_epilogue,
        'exit "$drmaa_status"',
    ]


def open_logs(
    redirects: Mapping[int, str],
    files: ClusterFiles,
    paths: Mapping[int, str],
    stderr_link: str = "",
) -> list[str]:
    """Return the lines that open the logs in ``redirects``, and chmod those in ``paths``.

    Both map file descriptors to paths. A log outside the cluster's directory keeps its permissions.
    """
    lines = [f"exec {fd}>>{with_id(path)} || exit" for fd, path in redirects.items()]
    if ours := [with_id(path) for path in paths.values() if path.startswith(f"{files.logs}/")]:
        lines += [f"chmod {files.log_mode} {' '.join(ours)} 2>/dev/null"]
    if stderr_link:
        link = with_id(stderr_link)
        lines += [
            "# If options have put the error log somewhere else, leave a link to it.",
            f"[ {link} -ef /proc/$$/fd/2 ] || [ ! -f /proc/$$/fd/2 ] ||",
            f'    ln -s "$(readlink /proc/$$/fd/2)" {link} 2>/dev/null',
        ]
    return lines


#: For how many seconds a job waits for the address of a scheduler that is moving to another job.
_ADDRESS_SECONDS = 600
#: The scheduler's address in bash, after the lines of ``wait_for_address``.
READ_ADDRESS = '"$drmaa_address"'


def wait_for_address() -> list[str]:
    """Return the lines that read the address of a scheduler which may move while the job waits."""
    return [
        "# Listing the directory makes NFS look for the file again.",
        f'until drmaa_address=$(ls "$drmaa_private" >/dev/null && cat "$drmaa_private/{ADDRESS}")',
        "do",
        f'    [ $((++drmaa_waited)) -lt {_ADDRESS_SECONDS} ] && [ -d "$drmaa_private" ] || exit 0',
        "    sleep 1",
        "done 2>/dev/null",
    ]


def our_workers(
    spec: JobSpec, dialect: Dialect, launcher: Launcher, address: str, memory: int, settings: str
) -> list[str]:
    """Return the lines that run the workers.

    The workers get everything by arguments, which pass through any wrapper. Their settings hold the
    key, and so come as a file and also on standard input: a wrapper may hide either of the two.
    ``address`` is already quoted for bash.
    """
    flags = {
        "--nworkers": spec.processes,
        "--nthreads": spec.threads,
        "--memory-limit": memory // spec.processes,
        "--resources": worker_args.write_resources(spec.resources),
        "--interface": spec.interface,
        "--death-timeout": f"{spec.death_timeout:g}",
        "--dashboard-address": "127.0.0.1:0",
    }
    arguments = [f"{flag}={value}" for flag, value in flags.items() if value]
    arguments += ["--no-dashboard", "--nanny" if spec.nanny else "--no-nanny"]
    own_limit, _ = worker_args.take(spec.worker_extra_args, "--memory-limit")
    every_gpu = ",".join(map(str, range(spec.gpus))) if spec.processes > 1 else ""
    asked_gpus = f"${{CUDA_VISIBLE_DEVICES:-{every_gpu}}}" if spec.gpus else ""
    python = launcher.on_this_node(spec.python, is_launched=spec.nodes > 1 or bool(spec.place))
    granted = "ulimit" if spec.place else dialect.granted_memory
    return [
        f'drmaa_memory="{"" if own_limit else granted}" drmaa_gpus=',
        *dialect.granted_gpus(spec),
        '[ -z "$drmaa_gpus" ] || export CUDA_VISIBLE_DEVICES=${CUDA_VISIBLE_DEVICES:-$drmaa_gpus}',
        "drmaa_gpus=${drmaa_gpus:+$CUDA_VISIBLE_DEVICES} drmaa_signal=$drmaa_scratch/signal",
        "# The workers hand over after these signals, so the shell only notes them and waits.",
        f"for drmaa_name in {SIGNALS}; do",
        '    [ -n "$(trap -p $drmaa_name)" ] ||',
        """        trap "echo SIG$drmaa_name > "'"$drmaa_signal"' $drmaa_name""",
        "done",
        f"(trap '' {SIGNALS}; {python} \\",
        f"    -c {quote(MAIN.format('node'))} \\",
        f'    "$DRMAA_JOB_ID" "$DRMAA_NODE/{spec.nodes}" "$DRMAA_JOB_START" "$DRMAA_HOST" \\',
        f'    "$DRMAA_SLOTS" "$drmaa_signal" "$drmaa_private/{settings}" "$drmaa_memory" \\',
        f'    "${{drmaa_gpus:-{asked_gpus}}}" {address} \\',
        '    --local-directory="$drmaa_scratch" \\',
        f'    {shlex.join([*arguments, *spec.worker_extra_args])} < "$drmaa_private/{settings}") &',
        WAIT,
        "# A wrapper around Python may have exited at a signal, while the workers still hand over.",
        f'until flock "$drmaa_signal{signals.LOCK_SUFFIX}" true; (( $? <= 128 ))',
        "do :; done 2>/dev/null",
        '[ ! -e "$drmaa_signal" ] || exit "$drmaa_status"',
    ]


def own_program(program: str, address: str, settings: str, extra: Sequence[str]) -> list[str]:
    """Return the lines that run the user's own ``program``.

    The program and ``address`` are already quoted for bash. Dask's own commands find the
    credentials in the file ``settings``.
    """
    return [
        f'export DASK_CONFIG="$drmaa_private/{settings}" PATH="$PATH:$drmaa_private"',
        'export DASK_TEMPORARY_DIRECTORY="$drmaa_scratch"',
        " ".join([program, address, *map(quote, extra)]),
        "drmaa_status=$?",
    ]


def service(command: Sequence[str]) -> list[str]:
    """Return the lines that run the scheduler of a detached cluster, and pass signals on to it.

    A batch system may signal only the shell. With USR1 it merely announces a suspension.
    """
    start = f'{shlex.join(command)} "$DRMAA_JOB_ID" "$DRMAA_JOB_START" &'
    return [start, "trap 'kill $!' INT TERM USR2; trap : USR1", WAIT]


def wrapper(python: Sequence[str], module: str) -> bytes:
    """Return a script that runs ``module``, for when the job's PATH lacks Dask's own command."""
    return f'#!/bin/sh\nexec {shlex.join(python)} -m {module} "$@"\n'.encode()


def _prologue(lines: Sequence[str]) -> list[str]:
    """Wrap the user's prologue, so that a line that fails is logged and ends the job."""
    if not lines:
        return []
    failed = causes.Cause(causes.Kind.PROLOGUE_FAILED, "The prologue ended with status $1 at: $2")
    return [
        "drmaa_failed() {",
        f"    {logs.echo_cause(failed)}; drmaa_ended $1",
        "}",
        # Unlike set -e, this spares sourced files and shell functions, where failures are routine.
        """trap 'drmaa_status=$?; [ "${#BASH_SOURCE[@]}" -gt 1 ] || { trap - EXIT; """
        """drmaa_failed $drmaa_status "${drmaa_lines[LINENO]}"; exit $drmaa_status; }' ERR""",
        'drmaa_left() { [[ $2 = exit* ]] && drmaa_failed "$@" || drmaa_failed $1 "a bash error"; }',
        """trap 'drmaa_left $? "$BASH_COMMAND"' EXIT""",
        *lines,
        "# Keep an exit trap of the prologue's own.",
        "drmaa_keep() { [[ ${3-} = drmaa_left* ]] || drmaa_on_exit=${3-}; }",
        'eval "drmaa_keep $(trap -p EXIT)"',
        "trap - ERR EXIT",
    ]


def with_id(path: str) -> str:
    """Quote a log path for bash, with variables in place of its placeholders."""
    ids = {
        f"{PLACEHOLDER}job": '"$DRMAA_JOB_ID"',
        f"{PLACEHOLDER}node": '"$DRMAA_NODE"',
        f"{PLACEHOLDER}any": "*",
    }
    return "".join(ids.get(part) or quote(part) for part in re.split(f"({'|'.join(ids)})", path))


def _expanding(path: str) -> str:
    """Quote a path so that only a leading ``~``, and each ``$NAME`` that is set, expand."""
    parts = re.split(r"(\$[A-Za-z_]\w*|\$\{[A-Za-z_]\w*\})", re.sub("^~(?=/|$)", "$HOME", path))
    return "".join(
        f"""${{{part.strip("${}")}-{quote(part)}}}""" if index % 2 else quote(part)
        for index, part in enumerate(parts)
        if part
    )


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
    launcher: Launcher,
    files: ClusterFiles,
    paths: Mapping[int, str],
    place: Place | None,
    variables: str,
) -> list[str]:
    """Return the start of a node's script, which opens its logs and reads any file of variables."""
    variable = launcher.node_number_variable
    number = f"${{2-${variable}}}" if variable else "$2"
    lines = [
        "#!/bin/bash",
        f'export DRMAA_JOB_ID="$1" DRMAA_NODE="{number}" DRMAA_JOB_START=$(date +%s)',
        f"drmaa_private={quote(str(files.private))}",
        *open_logs(paths, files, paths),
        *launcher.node_opening,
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
    granted = "You gave nodes=$drmaa_nodes, but the job has ${#drmaa_hosts[@]}. See its request."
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
        f'for drmaa_name in {SIGNALS}; do trap "drmaa_pass $drmaa_name" $drmaa_name; done',
        *_run(node_script, start, log),
        f"rm -f {_PID_FILE}",
        'exit "$drmaa_status"',
    ]


def on_one_node(place: Place, node_script: str, log: str) -> list[str]:
    """Return the lines that run ``node_script`` on one node of an allocation, and wait for it."""
    start = place.launcher.on_one_node(
        place.host, place.gpus_of_node, place.allocation_id, place.component
    )
    return [f"trap : {SIGNALS}", *_run(node_script, start, log), 'exit "$drmaa_status"']


def _run(node_script: str, start: list[str], log: str) -> list[str]:
    """Return the lines that ``start`` the nodes, and set ``drmaa_status`` to their highest."""
    paths = with_id(log.replace(f"{PLACEHOLDER}node", f"{PLACEHOLDER}any"))
    return [
        f'drmaa_command=(/bin/bash "$drmaa_private/{node_script}" "$DRMAA_JOB_ID")',
        *start,
        WAIT,
        "until wait; do :; done",
        "# Not every launcher reports that a node has failed.",
        f"drmaa_statuses=$(tail -qn 5 {paths} 2>/dev/null |",
        f"    {logs.EXITED.sed()})",
        "drmaa_status=$(printf '%s\\n' $drmaa_status $drmaa_statuses | sort -n | tail -n 1)",
        "drmaa_ended $drmaa_status",
    ]
