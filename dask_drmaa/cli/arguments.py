"""Flags, and the cluster keywords that they stand for. The cluster checks their values."""

from __future__ import annotations

import argparse
import itertools
from typing import Any, NoReturn

from .. import __version__
from ..errors import suggestion

_DESCRIPTIONS = {
    "serve": "Start a Dask scheduler and workers, and run until interrupted.",
    "demo": "Compute something on two workers, on the batch system if there is one.",
    "doctor": "Check each step from libdrmaa to a working worker, with one real job.",
}
_SINGLE = {
    "cores": "cores of each job",
    "processes": "workers in each job",
    "memory": "memory of each job, such as 8GiB",
    "walltime": "time limit of each job, such as 2h or 01:30:00",
    "gpus": "GPUs of each job",
    "queue": "queue or partition",
    "account": "account to charge",
    "project": "Grid Engine's project; elsewhere, the account",
    "job-name": "name of the jobs in the queue",
    "parallel-environment": "Grid Engine: what to ask several cores from",
    "memory-resource": "Grid Engine: the resource for memory",
    "gpu-resource": "Grid Engine: the resource for GPUs",
    "python": "the nodes' Python, or a command that starts it",
    "script": "a script to run in the place of our workers",
    "interface": "the workers' network interface",
    "local-directory": "scratch space on the nodes",
    "death-timeout": "how long a worker tries to reach the scheduler",
    "start-timeout": "how long a started job may take to connect",
    "backend": "auto, drmaa, slurm, htcondor or local",
    "dialect": "whose options an unrecognised libdrmaa takes",
    "log-directory": "a folder that the nodes can write to",
    "name": "name of the cluster",
    "max-jobs": "refuse to ask for more jobs than this (default: 10000)",
}
_REPEATED = {
    "job-extra-directives": "a native option, as in --job-extra-directives='-l ssd=1'",
    "job-directives-skip": "leave out generated options that contain this",
    "job-script-prologue": "a shell line to run before the workers",
    "job-script-epilogue": "a shell line to run after them",
    "worker-extra-args": "an argument for dask worker",
}
_PAIRS = {
    "env": "an environment variable of the jobs",
    "resources": "a Dask resource of each worker",
}
_OF_SCHEDULER = {
    "host": "address to listen on (default: all)",
    "port": "port, or range such as 9000:9100 (default: any; 8786 with --no-tls)",
    "contact-address": "the address that workers are given",
    "dashboard-address": "where the dashboard listens (default: 127.0.0.1:8787)",
}
_OWN = ("workers", "minimum", "maximum", "idle_timeout", "timeout")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"dask-drmaa: {message.rstrip('.')} (see {self.prog} --help)\n")


def _pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"write NAME=VALUE, not {text!r}")
    return name, value


def _workers(text: str) -> int:
    if text in ("demo", "doctor"):
        raise argparse.ArgumentTypeError(f"put {text} before the options")
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of workers, demo or doctor")
    return int(text)


def _parser(command: str) -> _Parser:
    parser = _Parser(
        prog="dask-drmaa" if command == "serve" else f"dask-drmaa {command}",
        description=_DESCRIPTIONS[command],
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"dask-drmaa {__version__}")
    if command == "serve":
        parser.usage = "dask-drmaa (WORKERS | --maximum N | demo | doctor) [options]"
        parser.epilog = f"demo: {_DESCRIPTIONS['demo']} doctor: {_DESCRIPTIONS['doctor']}"
        parser.add_argument("workers", nargs="?", type=_workers, default=None, help="how many")
        parser.add_argument("--minimum", metavar="N", help="adapt, keeping at least N workers")
        parser.add_argument("--maximum", metavar="N", help="adapt, up to N workers")
        parser.add_argument("--idle-timeout", metavar="TIME", help="adapt: keep idle jobs so long")
        parser.add_argument("--connection-file", metavar="PATH", help="default: dask-drmaa.json")
    else:
        parser.add_argument("--timeout", help="how long to wait in the queue (default: 10m)")

    jobs = parser.add_argument_group("jobs")
    for flag, text in _SINGLE.items():
        jobs.add_argument(f"--{flag}", metavar="VALUE", help=text)
    for flag, text in _REPEATED.items():
        jobs.add_argument(f"--{flag}", metavar="TEXT", action="append", help=f"{text}; repeatable")
    for flag, text in _PAIRS.items():
        jobs.add_argument(f"--{flag}", metavar="NAME=VALUE", action="append", type=_pair, help=text)
    jobs.add_argument("--no-nanny", dest="nanny", action="store_false", help="restart no worker")

    scheduler = parser.add_argument_group("scheduler")
    for flag, text in _OF_SCHEDULER.items():
        scheduler.add_argument(f"--{flag}", metavar="VALUE", help=text)
    scheduler.add_argument(
        "--no-tls", dest="security", action="store_false", help="let anyone connect and run code"
    )
    return parser


def parse(argv: list[str]) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """The command, its own arguments, and the cluster's keywords."""
    command, rest = (argv[0], argv[1:]) if argv[:1] in (["demo"], ["doctor"]) else ("serve", argv)
    parser = _parser(command)
    flags = list(parser._option_string_actions)
    for before, word in itertools.pairwise(["", *rest]):
        flag = word.partition("=")[0]
        if before.removeprefix("--") in _REPEATED and word.startswith("-") and " " not in word:
            parser.error(f"a value that starts with a dash needs an equals sign: {before}={word}")
        if flag.startswith("--") and flag not in flags and " " not in flag:
            hint = suggestion(flag, flags)
            parser.error(f"there is no option {flag}. {hint if hint.endswith('?') else ''}".strip())
    keywords = vars(parser.parse_args(rest))

    own = {name: value for name in _OWN if (value := keywords.pop(name, None)) is not None}
    if command == "serve" and ("workers" in own) == bool(own.keys() & {"minimum", "maximum"}):
        parser.error("give either a number of workers, or --minimum and --maximum to adapt")
    if own.keys() >= {"workers", "idle_timeout"}:
        parser.error("--idle-timeout goes with --minimum and --maximum")
    keywords.update({name: dict(keywords[name]) for name in _PAIRS if name in keywords})
    names = [flag.replace("-", "_") for flag in _OF_SCHEDULER]
    keywords["scheduler_options"] = {name: keywords.pop(name) for name in names if name in keywords}
    return command, own, keywords
