"""What all dialects share: reading native options, and letting the user's win."""

import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar

from ..errors import UNUSED_NODES, SubmissionError
from . import launchers
from .jobs import IdFormat
from .requests import JobRequest, Site, Submission

#: Refusals that speak of arrays, and those that a site's rule gives without naming a cause.
_MAYBE_ARRAYS = r"(?i)array|Access/permission denied|Unspecified error|rejected by (all|filter)"


@dataclass(frozen=True)
class Option:
    """One native option. Two with the same key ask for the same thing."""

    key: str
    flag: str
    values: tuple[str, ...] = ()

    @property
    def value(self) -> str:
        return " ".join(self.values)


Options = Mapping[str, Option]


@dataclass(frozen=True)
class NativeRequest:
    """A request in one batch system's words."""

    native: str
    #: The same options, one by one.
    options: tuple[str, ...]
    #: The time limit that those words ask for, after any rounding.
    walltime: float | None
    #: The memory that the user's own options ask for, if they do.
    memory: int | None
    warnings: tuple[str, ...]
    #: Template attributes that the user has given as native options.
    attributes: Mapping[str, str]


class Dialect:
    id_format: ClassVar[IdFormat] = IdFormat()
    #: Matches the start of ``drmsInfo``.
    drms_info: ClassVar[str] = ""
    #: The id of a job in an array and of a plain job, as a shell in the job spells them.
    job_id: ClassVar[str]
    plain_job_id: ClassVar[str]
    #: The same in a log path. Without them, the script opens its own logs.
    log_id: ClassVar[str] = ""
    plain_log_id: ClassVar[str] = ""
    #: What the submit command takes for a job's index in a log path.
    log_index: ClassVar[str] = ""
    #: What stands before an option at the head of a job script.
    directive: ClassVar[str] = "#"
    #: What a reader of those options may wonder about.
    remarks: ClassVar[tuple[str, ...]] = ()
    #: The paths that the batch system takes as they are.
    plain_path: ClassVar[str] = r"[A-Za-z0-9_/.+-]+"
    #: Whether the job's files travel with it.
    transfers_files: ClassVar[bool] = False
    cancel_command: ClassVar[str]
    launcher: ClassVar[launchers.Launcher]
    #: Options without which a job is killed with no signal that it could act on.
    signal_before_kill: ClassVar[tuple[str, ...]] = ()
    #: The MiB that a job was granted, as a shell in it spells them, or "ulimit" to take its limits.
    granted_memory: ClassVar[str] = "ulimit"
    #: Refusals that pass by themselves, those for the number of jobs, and those for an array's
    #: size, with the limit as a group.
    retryable: ClassVar[str] = r"(?!)"
    at_limit: ClassVar[str] = r"(?!)"
    limit_counts_tasks: ClassVar[bool] = True
    too_large: ClassVar[str] = r"(?!)"
    #: Keys that would change what a job's id is.
    reserved: ClassVar[tuple[str, ...]] = ()
    #: What to do instead of one of those.
    instead: ClassVar[Mapping[str, str]] = {}
    #: Other spellings of a key.
    aliases: ClassVar[Mapping[str, str]] = {}
    #: Keys that say what a template attribute says. They become that, and so they win.
    attributes: ClassVar[Mapping[str, str]] = {
        "-N": "jobName",
        "-o": "outputPath",
        "-e": "errorPath",
    }
    #: Flags whose value is a list of separate requests, and what stands between those.
    lists: ClassVar[Mapping[str, str]] = {}

    def __init__(self, site: Site) -> None:
        self.site = site

    def translate(self, job: JobRequest) -> NativeRequest:
        """Generate options for ``job``, and lay the user's own over them."""
        given = self._by_key(job.job_extra_directives)
        for key in given.keys() & self.reserved:
            advice = self.instead.get(key, "Leave it out.")
            raise ValueError(
                f"The native option {given[key].flag} is the cluster's to set. {advice}"
            )

        attributes = {
            name: given.pop(key).value for key, name in self.attributes.items() if key in given
        }
        generated = [line for line in self.generate(job, given) if not job.skips(line)]
        options = {**self._by_key(generated), **given}
        warnings = list(self.warnings(given, job))
        if job.nodes == 1 and self.spans_nodes(options):
            warnings.append(UNUSED_NODES)
        return NativeRequest(
            self.render(options.values()),
            tuple(self.render([option]) for option in options.values()),
            self.walltime(options, job),
            self.memory(given, job),
            tuple(warnings),
            attributes,
        )

    @classmethod
    def refusal(cls, words: str, array_limit: int | None = None) -> SubmissionError:
        """The error for a refusal in the batch system's own ``words``."""
        error = SubmissionError(f"The batch system refused the submission: {words.strip()}")
        error.summary = str(error).partition("\nusage:")[0].rstrip()
        if match := re.search(cls.too_large, words, re.IGNORECASE):
            error.too_large = True
            error.array_limit = int(match[1]) if match.lastindex else array_limit
        else:
            error.at_limit = bool(re.search(cls.at_limit, words, re.IGNORECASE))
            error.fewer_may_fit = cls.limit_counts_tasks
            error.retryable = error.at_limit or bool(re.search(cls.retryable, words, re.IGNORECASE))
            error.blames_arrays = not error.retryable and bool(re.search(_MAYBE_ARRAYS, words))
        return error

    @classmethod
    def takes_path(cls, path: str) -> bool:
        return bool(re.fullmatch(cls.plain_path, path))

    # What each batch system says in its own way

    def generate(self, job: JobRequest, given: Options) -> Iterator[str]:
        """Native options for ``job``. The ``given`` ones will replace those with their keys."""
        return iter(())

    def uses_arrays(self, job: JobRequest) -> bool:
        return job.job_arrays

    def template_options(self, submission: Submission) -> Iterator[tuple[str, ...]]:
        """The array and the template's attributes, as options of the submit command."""
        return iter(())

    def walltime(self, options: Options, job: JobRequest) -> float | None:
        return None

    def memory(self, given: Options, job: JobRequest) -> int | None:
        """Bytes for each node, if the ``given`` options ask for memory."""
        return None

    def warnings(self, given: Options, job: JobRequest) -> Iterator[str]:
        """Warnings of the ``given`` options."""
        return iter(())

    def spans_nodes(self, options: Options) -> bool:
        return False

    def check_name(self, job_name: str) -> None:
        """Raise if jobs cannot have this name."""

    def granted_gpus(self, job: JobRequest) -> list[str]:
        """Shell lines that set ``drmaa_gpus`` to the devices that the batch system has granted."""
        return []

    def can_find(self, native: str) -> bool:
        """Whether a submission with these options can be looked for."""
        return self.site.searchable

    # Reading and writing options

    def header(self, submission: Submission, request: NativeRequest) -> list[str]:
        """The whole request, as it would stand at the head of a script written by hand."""
        options = [*map(self.show, self.template_options(submission)), *request.options]
        return [f"{self.directive} {option}".replace("\n", r"\n") for option in options]

    def show(self, words: tuple[str, ...]) -> str:
        return shlex.join(words)

    def parse(self, line: str) -> Iterator[Option]:
        groups: list[list[str]] = []
        for word in self.split(re.sub(r"^\s*#(\$|SBATCH|PBS|BSUB)", "", line)):
            if re.match(r"--?[A-Za-z]", word):
                groups.append([word])
            elif groups:
                groups[-1].append(word)
            else:
                raise ValueError("it does not start with a flag")
        for flag, *values in groups:
            if flag not in self.lists:
                yield Option(self.aliases.get(flag, flag), flag, tuple(values))
                continue
            for name, item in self.items(flag, " ".join(values)):
                key = f"{flag} {name}"
                yield Option(self.aliases.get(key, key), flag, (item,))

    def split(self, line: str) -> list[str]:
        return shlex.split(line)

    def items(self, flag: str, text: str) -> Iterator[tuple[str, str]]:
        """The requests in the value of one of ``lists``, each after its name."""
        for item in text.split(self.lists[flag]):
            yield re.split("[=:]", item)[0], item

    def render(self, options: Iterable[Option]) -> str:
        words = []
        listed: dict[str, list[str]] = {}
        for option in options:
            if option.flag in self.lists:
                listed.setdefault(option.flag, []).append(option.value)
            else:
                words.append(self.spell(option.flag, option.values))
        words += [self.spell(flag, (self.join(flag, items),)) for flag, items in listed.items()]
        return " ".join(words)

    def join(self, flag: str, items: list[str]) -> str:
        return self.lists[flag].join(items)

    def spell(self, flag: str, values: tuple[str, ...]) -> str:
        return " ".join([flag, *map(self.quote, values)])

    def quote(self, word: str) -> str:
        """For Grid Engine's and LSF's libraries, which know both quotes and no escapes."""
        if re.fullmatch(r"""[^\s'"]+""", word):
            return word
        for mark in "\"'":
            if mark not in word:
                return f"{mark}{word}{mark}"
        raise ValueError(f"A native option cannot hold both kinds of quote: {word!r}")

    def _by_key(self, native: Iterable[str]) -> dict[str, Option]:
        options = {}
        for line in "\n".join(native).splitlines():
            try:
                options.update({option.key: option for option in self.parse(line)})
            except ValueError as error:
                raise ValueError(f"Bad native option {line!r}: {error}") from None
        return options


class Local(Dialect):
    """Processes on this machine. Requests meant for a batch system are left out."""

    job_id = plain_job_id = "$$"
    cancel_command = "kill"
    launcher = launchers.Here()
    granted_memory = "0"

    def parse(self, line: str) -> Iterator[Option]:
        return iter(())


def value(options: Options, key: str) -> str:
    return options[key].value if key in options else ""


def setting(options: Options, key: str) -> str:
    """What follows the name in a listed ``name=value``, or nothing."""
    return value(options, key).partition("=")[2]


def read_clock(text: str, last_unit: int = 1) -> float | None:
    """Seconds in ``[[H:]M:]S``, or with ``last_unit`` 60 in ``[H:]M``. None for no limit."""
    if not re.fullmatch(r"\d*(:\d*){0,2}", text):
        return None
    parts = reversed(text.split(":"))
    return sum(int(part or 0) * 60**place for place, part in enumerate(parts)) * last_unit or None


def unquoted(word: str) -> str:
    """For libraries that split native options at every space."""
    if re.search(r"\s", word):
        raise ValueError(f"This libdrmaa cannot take a native option with a space: {word!r}")
    return word
