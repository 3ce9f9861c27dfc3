"""The ``dask-drmaa`` command.

Each command imports what it needs only when it runs, so that ``--help``, ``list``, ``logs`` and
mistakes in the arguments do not wait for Dask's import.
"""

import itertools
import json
import os
import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import click

from .. import __version__
from ..errors import BatchSystemError, ClosedError, printable
from ..utils import units
from ..utils.output import aligned, echo
from . import options

#: The command that runs if the first argument names none.
_DEFAULT_COMMAND = "serve"


def main(argv: list[str] | None = None) -> int:
    """Run a command line, and return its exit status. An error is printed without a traceback."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    try:
        # click's own main() has other exit statuses for Ctrl-C and for a closed pipe.
        with group.make_context("dask-drmaa", sys.argv[1:] if argv is None else argv) as context:
            status: int = group.invoke(context) or 0
        sys.stdout.flush()
    except click.exceptions.Exit:  # after --help or --version
        return 0
    except click.UsageError as error:
        guesses = getattr(error, "possibilities", None)  # only an unknown flag has these
        hint = f"Did you mean {guesses[0]!r}?" if guesses else "See --help."
        message = (error.message or error.format_message()).rstrip(".")
        echo(f"dask-drmaa: {message}. {hint}", is_error=True)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as into head; Python would try to write once more at its exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (BatchSystemError, ClosedError, ImportError, OSError, TypeError, ValueError) as error:
        echo(f"dask-drmaa: {error}", is_error=True)
        return 1
    return status


class _Command(click.Command):
    """A command with ``--version`` and clearer errors. It gets only the options that were given."""

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self.short_help = self.help  # click would cut it short
        click.version_option(__version__, message="dask-drmaa %(version)s")(self)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        needs_value = {
            option.opts[0]
            for option in self.params
            if isinstance(option, click.Option) and not option.is_flag
        }
        for flag, word in itertools.pairwise(args):
            # click would take the next flag for a value that the user has forgotten.
            if flag in needs_value and re.fullmatch(r"-[^\s\d.]\S*", word):
                ctx.fail(f"{flag} needs a value. If that starts with a dash: {flag}={word}")
        try:
            rest = super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            raise options.hint_for_native_option(error.option_name) or error from None
        flags = ctx.params = {key: value for key, value in ctx.params.items() if value is not None}
        only_resizes = self.name == "scale" and "max_core_hours" not in flags
        options.check_size(flags, required=self.name == _DEFAULT_COMMAND or only_resizes)
        return rest


class _DefaultCommand(_Command):
    """The command that has no name on the command line. Its help is the program's."""

    def format_usage(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        formatter.write_usage("dask-drmaa", "[OPTIONS] (WORKERS | --maximum N | COMMAND)")

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        group.format_commands(ctx, formatter)
        super().format_options(ctx, formatter)


class _Group(click.Group):
    """A group in which a command line may leave out the name of the default command."""

    command_class = _Command

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        return super().parse_args(ctx, self.with_command_name(args))

    def with_command_name(self, args: list[str]) -> list[str]:
        """Return the arguments, after the default command's name if they name no command."""
        return list(args) if args and self.is_named_command(args[0]) else [_DEFAULT_COMMAND, *args]

    def is_named_command(self, word: str) -> bool:
        return word in self.commands and word != _DEFAULT_COMMAND


group = _Group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})


def _workers(text: str) -> int:
    if not text.isdecimal():
        raise click.UsageError(f"{text!r} is not a number of workers")
    return int(text)


def _workers_or_command(text: str) -> int:
    """Convert the default command's argument, which may be a misplaced or misspelt command."""
    if group.is_named_command(text):
        raise click.UsageError(f"put {text} before the options")
    if not text.isdecimal():
        raise click.UsageError(
            f"{text!r} is not a number of workers, demo or doctor, or another command"
        )
    return int(text)


# Clusters that run in this process


@group.command(_DEFAULT_COMMAND, cls=_DefaultCommand, hidden=True)
@click.argument("workers", required=False, type=_workers_or_command)
@options.bounds
@options.value("--connection-file", "the file that clients connect with (default: dask-drmaa.json)")
@options.foreground_cluster
def serve(workers: int | None = None, **flags: Any) -> None:
    """Start a Dask scheduler and workers, and run until interrupted."""
    from . import foreground

    bounds = options.pop_bounds(flags)
    foreground.serve(options.cluster_keywords(flags), workers, bounds)


@group.command()
@options.timeout
@options.foreground_cluster
def demo(timeout: str, **flags: Any) -> None:
    """Compute something on two workers, on the batch system if there is one."""
    from . import foreground

    foreground.demo(options.cluster_keywords(flags), timeout)


@group.command("doctor")
@options.timeout
@options.foreground_cluster
def run_doctor(timeout: str, **flags: Any) -> int:
    """Check that workers can run at this site, by following one real job."""
    from . import doctor

    return doctor.run(options.cluster_keywords(flags), timeout)


# Detached clusters


@group.command()
@click.argument("name")
@click.argument("workers", required=False, type=_workers)
@options.bounds
@options.pairs("--scheduler-job", "run the scheduler in a job with this keyword, as in walltime=2d")
@options.value("--unused-timeout", "end after this long with no client or task (default: 1h)")
@options.value("--connection-file", "also write a file for dask_drmaa.connect()")
@options.cluster
@options.switch("--no-tls", "security", False, "", hidden=True)  # it is refused, with the reason
def start(name: str, workers: int | None = None, **flags: Any) -> None:
    """Start a cluster that outlives this command, or attach to it."""
    from . import detached

    bounds = options.pop_bounds(flags)
    detached.start(name, options.cluster_keywords(flags), workers, bounds)


@group.command("list")
@options.as_json
def list_clusters(as_json: bool) -> None:
    """Show the detached clusters."""
    from ..detached import records

    with ThreadPoolExecutor(8) as threads:
        found = list(filter(None, threads.map(_summary_unless_gone, records.names())))
    if as_json:
        echo(json.dumps(found, indent=2))
    elif found:
        headings = ("name", "state", "workers", "jobs", "started", "size", "scheduler")
        for summary in found:
            summary["size"] = units.short_size(max(summary["size"], units.MiB))
        echo(aligned([headings, *([str(summary[key]) for key in headings] for summary in found)]))
    else:
        echo("No detached cluster is running.")


def _summary_unless_gone(name: str) -> dict[str, Any] | None:
    """Describe a live or saved cluster. Clean up after a dead one, and say so on standard error."""
    from ..detached import health, records, saved

    try:
        record = health.check(records.read(name))
    except records.NoRecordError:
        return None
    except (BatchSystemError, OSError, ValueError) as error:
        echo(error, is_error=True)
        return None
    if record.cleaned_up and not record.reported:
        echo(health.report_ending(record), is_error=True)
    return saved.summary(record) if not record.cleaned_up or saved.can_resume(record) else None


@group.command()
@click.argument("name")
@options.as_json
def status(name: str, as_json: bool) -> None:
    """Show a detached cluster's tasks, jobs, usage and latest warnings."""
    from . import reports

    reports.status(name, as_json)


@group.command()
@click.argument("name")
@options.as_json
def failures(name: str, as_json: bool) -> None:
    """List a detached cluster's failed tasks, with their arguments and causes."""
    from . import reports

    reports.failures(name, as_json)


@group.command()
@click.argument("name")
@click.option("--new-code", is_flag=True, help="run them with your modules as they are now")
def retry(name: str, new_code: bool) -> None:
    """Run a detached cluster's failed tasks again."""
    from . import detached

    detached.retry(name, new_code)


@group.command()
@click.argument("name")
def resume(name: str) -> None:
    """Start a new scheduler for a detached cluster that has lost its own."""
    from . import detached

    detached.resume(name)


@group.command()
@click.argument("name")
@click.argument("workers", required=False, type=_workers)
@options.bounds
@options.value("--pool", "the pool to scale, if not the default one")
@options.value("--max-core-hours", "a new limit on what the jobs may cost")
def scale(name: str, workers: int | None = None, **flags: Any) -> None:
    """Set the size of a detached cluster."""
    from . import detached

    bounds = options.pop_bounds(flags)
    detached.scale(name, workers, bounds, **flags)


@group.command()
@click.argument("name")
def logs(name: str) -> None:
    """Print the logs of a detached cluster's schedulers."""
    from ..detached import records, saved

    try:
        latest = Path(records.read(name).log)
    except records.NoRecordError:
        if not (report := saved.last_report(name)):
            raise
        latest = Path(report["log"])
    paths = [path for path in latest.parent.glob("scheduler.*") if path.suffix != ".out"]
    if not paths:
        raise FileNotFoundError(
            f"There is no log {latest}. A scheduler's job has one only once it runs."
        )
    # Each scheduler's job has its own log, and later jobs have higher numbers.
    for path in sorted(paths, key=lambda path: [*map(int, re.findall(r"\d+", path.name))]):
        with open(path, errors="backslashreplace", newline="\n") as log:
            sys.stdout.writelines(map(printable, log))


@group.command()
@click.argument("name")
def stop(name: str) -> None:
    """End a detached cluster and all its jobs, and delete its results."""
    from . import detached

    detached.stop(name)
