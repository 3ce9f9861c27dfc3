"""The options and launcher of Grid Engine and its forks. Each site names its own resources."""

import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from ...utils import units
from ..dialect import Dialect
from ..jobs import IdFormat
from ..launchers import Launcher
from ..options import Option, Options, quote_without_escapes, read_clock, setting
from ..requests import DRMAA_INDEX, JobRequest, Submission, spare_address_space

#: The names that sites usually give to their resources for memory and for GPUs.
_MEMORY = ("mem_free", "m_mem_free", "virtual_free", "h_vmem", "h_data", "h_rss", "mem", "memory",
           "ram", "ram_free", "mem_req", "mem_token", "rmem", "tmem")  # fmt: skip
_GPU = ("gpu", "gpus", "ngpu", "ngpus", "gpu_card", "cuda")
_ADDRESS_SPACE = ("h_vmem", "h_data")
#: The options that are only wishes when they follow -soft.
_MAY_BE_SOFT = ("-l", "-q", "-masterq")


class SiteConfig(NamedTuple):
    """What qconf shows of a site. This is ``Site.config``."""

    #: The parallel environments that keep a job on one host. None if qconf did not answer.
    environments: tuple[str, ...] | None = None
    #: Those in which a job can start tasks on further hosts, each with its ``allocation_rule``.
    wide_environments: Mapping[str, str] = {}
    #: The requestable resources, and whether each is consumable: YES, JOB or NO.
    resources: Mapping[str, str] = {}
    #: False at a site in a cloud that has yet to start its first execution host.
    has_hosts: bool = True


class Qrsh(Launcher):
    """Starts a task on another host of a parallel job."""

    program = "qrsh"
    slots_variable = "NSLOTS"
    directory = "${SGE_BINARY_PATH:-/usr/bin}"
    hosts = """awk '!seen[$1]++ { print $1 }' "${PE_HOSTFILE:-/dev/stdin}" <<< "$HOSTNAME\""""
    # Grid Engine kills the whole job when one of its tasks is killed, so a shell stands between.
    prefix = (
        'qrsh -inherit -nostdin -noshell "$drmaa_host" '
        """/bin/sh -c 'trap : INT TERM USR1 USR2; "$@"; exit $(( $? > 0 ))' sh"""
    )

    def command(self, wrapper: str = "") -> str:
        # The first host needs no launcher, and the job script may hold its only slot.
        remote = f'[ "$drmaa_host" = "$drmaa_hosts" ] || drmaa_prefix=({wrapper}{self.prefix})'
        return f'{remote}; "${{drmaa_prefix[@]}}" "${{drmaa_command[@]}}"'


class GridEngine(Dialect):
    """Options of qsub. Job 1 of array 34 has the id ``34.1``."""

    id_format = IdFormat(r"(?P<array>\d+)\.(?P<task>\d+)")
    job_id = "$JOB_ID.$SGE_TASK_ID"
    log_id = f"$JOB_ID.{DRMAA_INDEX}"
    plain_job_id = plain_log_id = "$JOB_ID"
    log_index = "$TASK_ID"
    array_placeholders, index_placeholders = ("$JOB_ID",), (log_index,)
    directive = "#$"
    submit_command, cancel_command = "qsub", "qdel"
    launcher = Qrsh()
    signal_before_kill = ("-notify",)
    retryable = r"try again later"
    at_limit = r"jobs are allowed"
    # An array is one job, so a smaller one would only use up the place that becomes free.
    limit_counts_tasks = False
    too_large = r"more than (\d+) tasks"
    reserved = ("-t", "-b", "-shell", "-clear", "-verify", "-sync y", "-@")
    instead = {
        "-t": "Use scale(jobs=).",
        "-verify": "To check a request, run dask-drmaa doctor.",
        "-@": "Give the file's lines in job_extra_directives.",
    }
    aliases = {"-l mf": "-l mem_free", "-l vf": "-l virtual_free"}
    attributes = {"-N": "jobName", "-o": "outputPath", "-e": "errorPath", "-wd": "workingDirectory"}
    lists = {"-l": ",", "-ac": ",", "-v": ","}
    repeatable = ("-hold_jid", "-M", "-m")
    extras = {"-r": r"re-?run|(?<!\S)-r\b"}

    @property
    def config(self) -> SiteConfig:
        return self.site.config or SiteConfig()

    def generate(self, job: JobRequest, given: Options) -> Iterator[str]:
        yield "-r n"
        if job.queue:
            yield f"-q {job.queue}"
        if job.account:
            yield f"-A {job.account}"
        if job.project:
            yield f"-P {job.project}"
        if job.walltime:
            yield f"-l h_rt={units.hms(job.walltime)}"

        slots = _job_slots(job, given)
        if job.nodes > 1 and "-pe" not in given:
            yield f"-pe {self._wide_environment(job)} {job.nodes * slots}"
        elif slots > 1 and "-pe" not in given:
            yield f"-pe {self._environment(job)} {slots}"
        if job.gpus and not self._among(given, job.gpu_resource, _GPU):
            name = job.gpu_resource or self._gpu_resource()
            # Rounded down, since six times 0.166667 would be more than a node's one GPU.
            share = math.floor(job.gpus / self._shares(name, slots) * 10**6) / 10**6
            yield f"-l {name}={share:.10g}"
        memory = self._among(given, job.memory_resource, _MEMORY)
        if job.memory and not memory:
            name = job.memory_resource or self._memory_resource()
            spare = spare_address_space(job.processes) if name in _ADDRESS_SPACE else 0
            yield f"-l {name}={units.mebibytes((job.memory + spare) / self._shares(name, slots))}M"
            memory = [name]
        measured = [name for name in memory if self.config.resources.get(name) == "NO"]
        if any(name.endswith("_free") for name in measured) or not self.config.has_hosts:
            # DRMAA's default, -w e, finds no queue for a measured value, or while there is no host.
            yield "-w n"

    def template_options(self, submission: Submission) -> Iterator[tuple[str, ...]]:
        if submission.is_array:
            yield "-t", f"1-{submission.count}"
        yield "-N", submission.template["jobName"]
        yield "-wd", submission.template["workingDirectory"]
        yield "-o", submission.log_path("outputPath", self.log_index)
        yield "-e", submission.log_path("errorPath", self.log_index)
        if submission.held:
            yield ("-h",)

    def _environment(self, job: JobRequest) -> str:
        """Choose the parallel environment for a job of several cores on one host."""
        found = self.config.environments
        if job.parallel_environment:
            return job.parallel_environment
        if found and len(found) == 1:
            return found[0]
        seen = "qconf did not answer" if found is None else f"it has {_listed(found)}"
        raise ValueError(
            f"cores={job.cores} needs a parallel environment that keeps a job on one host, and "
            f"this site has no clear one ({seen}). Name it with parallel_environment=."
        )

    def _wide_environment(self, job: JobRequest) -> str:
        """Choose the parallel environment for a job of several nodes.

        Only a fixed allocation rule makes sure that each host gets ``cores`` slots.
        """
        wide, named = self.config.wide_environments, job.parallel_environment
        if named and (self.config.environments is None or "*" in named):
            return named
        fixed = [name for name, rule in wide.items() if rule == str(job.cores)]
        if named and (named in fixed or wide.get(named, "").startswith("$")):
            return named
        if len(fixed) == 1 and not named:
            return fixed[0]
        found = _listed(f"{name} with {rule}" for name, rule in wide.items())
        problem = f"{named} does not" if named else "There is not exactly one"
        raise ValueError(
            f"nodes={job.nodes} needs a parallel environment with control_slaves TRUE that gives "
            f"each host cores={job.cores} slots. {problem} (for several hosts, qconf shows "
            f"{found}). Name one with parallel_environment=, or choose cores= to match."
        )

    def _memory_resource(self) -> str:
        """Choose the site's resource for memory: the only consumable one, or else mem_free."""
        found = [name for name in _MEMORY if self.config.resources.get(name, "NO") != "NO"]
        if not found and "mem_free" in self.config.resources:
            return "mem_free"
        return _only(found, "memory")

    def _gpu_resource(self) -> str:
        return _only([name for name in _GPU if name in self.config.resources], "gpu")

    def _shares(self, resource: str, slots: int) -> int:
        """Return the factor by which Grid Engine will multiply a request for ``resource``."""
        consumable = self.config.resources.get(resource, "YES")
        per_slot = consumable == "YES" or (consumable == "NO" and resource.startswith("h_"))
        return slots if per_slot else 1

    @staticmethod
    def _among(options: Options, named: str | None, usual: Iterable[str]) -> list[str]:
        """Return the resources that ``options`` ask for, of the ``named`` one or else the usual."""
        return [name for name in ([named] if named else usual) if f"-l {name}" in options]

    def walltime(self, options: Options, job: JobRequest) -> float | None:
        limits = (read_clock(setting(options, f"-l {name}")) for name in ("h_rt", "s_rt"))
        return min(filter(None, limits), default=None)

    def memory(self, given: Options, job: JobRequest) -> int | None:
        sizes = []
        for name in self._among(given, job.memory_resource, _MEMORY):
            # Here a small letter is decimal, and a capital is binary.
            size = units.read_size(re.sub("([kmgt])$", r"\1b", setting(given, f"-l {name}")))
            sizes.append((size or 0) * self._shares(name, _job_slots(job, given)))
        return min(filter(None, sizes), default=None)

    def warnings(self, given: Options, job: JobRequest) -> Iterator[str]:
        for name in self._among(given, None, _ADDRESS_SPACE) if job.memory else ():
            needed = (job.memory or 0) + spare_address_space(job.processes)
            if (self.memory(given, replace(job, memory_resource=name)) or needed) < needed:
                share = units.mebibytes(needed / self._shares(name, _job_slots(job, given)))
                yield (
                    f"The workers get less than memory=, because {name} limits address space, of "
                    f"which Python reserves more than it uses. Ask for {name}={share}M."
                )

    def spans_nodes(self, options: Options) -> bool:
        if self.config.environments is None or (_slots(options) or 1) == 1:
            return False
        name = options["-pe"].values[0]
        return "*" not in name and name not in self.config.environments

    def granted_gpus(self, job: JobRequest) -> list[str]:
        # Forks with resource maps name the devices, as in "gpu0 gpu3". A mere count is like "2.0".
        names = [re.sub(r"\W", "_", job.gpu_resource)] if job.gpu_resource else _GPU
        first_set = "".join(f"${{SGE_HGR_{name}-" for name in names) + "}" * len(names)
        return [
            f"drmaa_gpus={first_set}",
            "drmaa_gpus=${drmaa_gpus/*.*/} drmaa_gpus=${drmaa_gpus//gpu/}",
            "drmaa_gpus=${drmaa_gpus// /,}",
        ]

    def check_name(self, job_name: str) -> None:
        if job_name[0].isdigit():
            raise ValueError(
                f"Bad job name {job_name!r}: Grid Engine allows no digit at the start. "
                f"Did you mean 'dask-{job_name}'?"
            )

    def quote(self, word: str) -> str:
        return quote_without_escapes(word)

    def parse(self, line: str) -> Iterator[Option]:
        # A -soft holds until the next -hard or the end of its line. Each soft request gets a pair
        # of its own, so that it replaces nothing and our options stay hard.
        is_soft = False
        for option in super().parse(line):
            if option.flag in ("-soft", "-hard"):
                is_soft = option.flag == "-soft"
            elif is_soft and option.flag in _MAY_BE_SOFT:
                yield Option(f"-soft {option.key}", "-soft", (option.flag, *option.values, "-hard"))
            elif option.flag == "-sync":
                yield replace(option, key=f"-sync {option.value[:1].lower()}")
            elif option.flag == "-wd":  # Grid Engine knows $HOME and $USER there
                yield replace(option, values=(os.path.expandvars(option.value),))
            elif (option.flag, option.value) != ("-w", "e"):  # the default must not replace -w n
                yield option

    def items(self, flag: str, text: str) -> Iterator[tuple[str, str]]:
        return super().items(flag, re.sub(r",?\s+(?=\w+=)", ",", text) if flag == "-l" else text)


def _slots(options: Options) -> int | None:
    """Return the fewest slots that ``-pe name 4`` or ``-pe name 4-8`` grants."""
    match = re.fullmatch(r"\S+ (\d+).*", options["-pe"].value) if "-pe" in options else None
    return int(match[1]) if match else None


def _job_slots(job: JobRequest, given: Options) -> int:
    """Return the number of slots that the job will have on each node."""
    if "-pe" in given:
        return (_slots(given) or 1) // job.nodes or 1
    return 1 if any(text.strip() == "-pe" for text in job.job_directives_skip) else job.cores


def _only(found: list[str], what: str) -> str:
    """Return the one resource that was found, or raise an error that names the keyword to set."""
    if len(found) != 1:
        raise ValueError(
            f"This site has no clear resource for {what} requests (qconf -sc shows "
            f"{_listed(found)}). Name it with {what}_resource=."
        )
    return found[0]


def _listed(names: Iterable[str]) -> str:
    return ", ".join(names) or "none"
