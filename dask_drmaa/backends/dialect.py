"""Translate a job's keywords into a batch system's native options, where the user's own win."""

import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar

from ..errors import UNUSED_NODES, SubmissionError
from .jobs import IdFormat
from .launchers import Launcher
from .requests import JobRequest, Site, Submission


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

    #: All options in one string, as libdrmaa takes them.
    native: str
    #: The same options, one for each line of a script's header.
    options: tuple[str, ...]
    #: The same options, as unquoted arguments of the submit command.
    arguments: tuple[str, ...]
    #: The time limit that the options ask for, after any rounding.
    walltime: float | None
    #: The memory that the user's own options ask for, if they do.
    memory: int | None
    warnings: tuple[str, ...]
    #: Template attributes that the user has given as native options.
    attributes: Mapping[str, str]


class Dialect:
    """How one batch system spells requests, job ids, log paths and refusals.

    A dialect is pure: it runs no command. A subclass must set ``job_id``, ``plain_job_id`` and
    ``cancel_command``, and usually overrides ``generate`` and ``template_options``.
    """

    # Job ids

    id_format: ClassVar[IdFormat] = IdFormat()
    #: The id of a job in an array and of a plain job, as bash in the job spells them.
    job_id: ClassVar[str]
    plain_job_id: ClassVar[str]

    # Logs

    #: The same two ids in a log path. Without them, the job script opens its own logs.
    log_id: ClassVar[str] = ""
    plain_log_id: ClassVar[str] = ""
    #: What the submit command takes for a job's index in a log path.
    log_index: ClassVar[str] = ""
    #: Every way to write the array's id, and the job's index, in a log path of the user's own.
    array_placeholders: ClassVar[tuple[str, ...]] = ()
    index_placeholders: ClassVar[tuple[str, ...]] = ()
    #: Whether the batch system fills in an index for a plain job too.
    plain_jobs_have_index: ClassVar[bool] = False
    #: Whether the batch system opens log paths of the user's own. If not, the job script does.
    opens_logs: ClassVar[bool] = True
    #: Matches the paths that the batch system takes as they are.
    plain_path: ClassVar[str] = r"[A-Za-z0-9_/.+-]+"

    # The job script

    #: What stands before an option at the head of a job script.
    directive: ClassVar[str] = "#"
    #: Comments for that header, about options that may surprise its reader.
    remarks: ClassVar[tuple[str, ...]] = ()
    #: Whether the batch system copies the job's files to the node.
    transfers_files: ClassVar[bool] = False
    launcher: ClassVar[Launcher] = Launcher()
    #: Options without which a job is killed with no signal that it could act on.
    signal_before_kill: ClassVar[tuple[str, ...]] = ()
    #: The MiB that a job was granted, as bash in the job spells them, or "ulimit" for its limits.
    granted_memory: ClassVar[str] = "ulimit"
    cancel_command: ClassVar[str]

    # Patterns that classify the refusal of a submission

    #: The cause will pass by itself.
    retryable: ClassVar[str] = r"(?!)"
    #: The user has too many jobs, and whether that limit counts each job of an array.
    at_limit: ClassVar[str] = r"(?!)"
    limit_counts_tasks: ClassVar[bool] = True
    #: The array is too large. A group, if there is one, holds the limit.
    too_large: ClassVar[str] = r"(?!)"
    #: A site's rule refuses without naming a cause, which may be that it allows no arrays.
    vague_refusal: ClassVar[str] = r"(?!)"

    # Native options, by their keys

    #: Options that the user may not give, because they would change what a job's id is.
    reserved: ClassVar[tuple[str, ...]] = ()
    #: Advice for a user who gives one of those.
    instead: ClassVar[Mapping[str, str]] = {}
    #: Other spellings of a key.
    aliases: ClassVar[Mapping[str, str]] = {}
    #: Options that mean the same as a template attribute. The user's value replaces the attribute.
    attributes: ClassVar[Mapping[str, str]] = {}
    #: Flags whose value is a list of separate requests, each with the list's separator.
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
        merged = self._merge_lists(options.values())
        return NativeRequest(
            self.render(merged),
            tuple(self.spell(option) for option in options.values()),
            tuple(word for option in merged for word in self.arguments(option)),
            self.walltime(options, job),
            self.memory(given, job),
            tuple(warnings),
            attributes,
        )

    @classmethod
    def refusal(cls, words: str, array_limit: int | None = None) -> SubmissionError:
        """Return the error for a refused submission, classified by the batch system's ``words``."""
        error = SubmissionError(f"The batch system refused the submission: {words.strip()}")
        error.summary = str(error).partition("\nusage:")[0].rstrip()
        if match := re.search(cls.too_large, words, re.IGNORECASE):
            error.too_large = True
            error.array_limit = int(match[1]) if match.lastindex else array_limit
        else:
            error.at_limit = bool(re.search(cls.at_limit, words, re.IGNORECASE))
            error.fewer_may_fit = cls.limit_counts_tasks
            error.retryable = error.at_limit or bool(re.search(cls.retryable, words, re.IGNORECASE))
            maybe_arrays = re.search(f"array|{cls.vague_refusal}", words, re.IGNORECASE)
            error.blames_arrays = not error.retryable and bool(maybe_arrays)
        return error

    @classmethod
    def takes_path(cls, path: str) -> bool:
        """Return whether ``path`` can be given to the batch system without being mangled."""
        return bool(re.fullmatch(cls.plain_path, path))

    # What each batch system says in its own way

    def generate(self, job: JobRequest, given: Options) -> Iterator[str]:
        """Yield native options for ``job``. The ``given`` ones will replace any with their keys."""
        return iter(())

    def uses_arrays(self, job: JobRequest) -> bool:
        """Return whether to submit these jobs as job arrays."""
        return job.job_arrays

    def template_options(self, submission: Submission) -> Iterator[tuple[str, ...]]:
        """Yield the array's size and the template's attributes, as the submit command's options."""
        return iter(())

    def walltime(self, options: Options, job: JobRequest) -> float | None:
        """Return the time limit in seconds that ``options`` ask for, if any."""
        return None

    def memory(self, given: Options, job: JobRequest) -> int | None:
        """Return the bytes for each node, if the user's ``given`` options ask for memory."""
        return None

    def warnings(self, given: Options, job: JobRequest) -> Iterator[str]:
        """Yield warnings about the user's ``given`` options."""
        return iter(())

    def spans_nodes(self, options: Options) -> bool:
        """Return whether ``options`` ask for more than one node."""
        return False

    def check_name(self, job_name: str) -> None:
        """Raise ``ValueError`` if jobs cannot have this name."""

    def check_script(self, script: bytes) -> None:
        """Raise ``ValueError`` if the batch system would not take this job script."""

    def granted_gpus(self, job: JobRequest) -> list[str]:
        """Return lines of bash that set ``drmaa_gpus`` to the devices that the job was granted."""
        return []

    def can_find(self, native: str) -> bool:
        """Return whether a poll can find a submission with these options, if its ids are lost."""
        return self.site.searchable

    # Reading and writing options

    def header(self, submission: Submission, request: NativeRequest) -> list[str]:
        """Return the whole request, as it would stand at the head of a script written by hand."""
        options = [*map(self.show, self.template_options(submission)), *request.options]
        return [f"{self.directive} {option}".replace("\n", r"\n") for option in options]

    def show(self, words: tuple[str, ...]) -> str:
        """Write one of ``template_options`` as text."""
        return shlex.join(words)

    def parse(self, line: str) -> Iterator[Option]:
        """Yield the options in one line, which may start as a line of a script's header does."""
        groups: list[list[str]] = []
        for word in self.split(line.lstrip().removeprefix(self.directive)):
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
        """Split a line into flags and values."""
        return shlex.split(line)

    def items(self, flag: str, text: str) -> Iterator[tuple[str, str]]:
        """Split the value of a flag in ``lists``, and yield each request as (name, text)."""
        for item in text.split(self.lists[flag]):
            yield re.split("[=:]", item)[0], item

    def join(self, flag: str, items: list[str]) -> str:
        """Join requests into the value of a flag in ``lists``."""
        return self.lists[flag].join(items)

    def arguments(self, option: Option) -> tuple[str, ...]:
        """Return an option as arguments of the submit command."""
        return option.flag, *option.values

    def spell(self, option: Option) -> str:
        """Write an option as text, with its values quoted."""
        return " ".join([option.flag, *map(self.quote, option.values)])

    def render(self, options: Iterable[Option]) -> str:
        """Write all options as one string."""
        return " ".join(map(self.spell, options))

    def quote(self, word: str) -> str:
        """Quote a value so that it stays one word."""
        return shlex.quote(word)

    def _merge_lists(self, options: Iterable[Option]) -> list[Option]:
        """Merge all options that share a flag in ``lists`` into one, and put those last."""
        merged = []
        listed: dict[str, list[str]] = {}
        for option in options:
            if option.flag in self.lists:
                listed.setdefault(option.flag, []).append(option.value)
            else:
                merged.append(option)
        return merged + [Option(flag, flag, (self.join(flag, listed[flag]),)) for flag in listed]

    def _by_key(self, native: Iterable[str]) -> dict[str, Option]:
        """Parse lines of options. Of two options with the same key, the later one wins."""
        options = {}
        for line in "\n".join(native).splitlines():
            try:
                options.update({option.key: option for option in self.parse(line)})
            except ValueError as error:
                raise ValueError(f"Bad native option {line!r}: {error}") from None
        return options


def value(options: Options, key: str) -> str:
    """Return the value of the option with this key, or ""."""
    return options[key].value if key in options else ""


def setting(options: Options, key: str) -> str:
    """Return what follows the name in an option of the form ``name=value``, or ""."""
    return value(options, key).partition("=")[2]


def read_clock(text: str, last_unit: int = 1) -> float | None:
    """Return the seconds in ``[[H:]M:]S``, or in ``[H:]M`` if ``last_unit`` is 60, or else None."""
    if not re.fullmatch(r"\d*(:\d*){0,2}", text):
        return None
    parts = reversed(text.split(":"))
    return sum(int(part or 0) * 60**place for place, part in enumerate(parts)) * last_unit or None


def quote_without_escapes(word: str) -> str:
    """Quote a value for a libdrmaa that knows both kinds of quote, and no escapes."""
    if re.fullmatch(r"""[^\s'"]+""", word):
        return word
    for quote in "\"'":
        if quote not in word:
            return f"{quote}{word}{quote}"
    raise ValueError(f"A native option cannot hold both kinds of quote: {word!r}")


def unquoted(word: str) -> str:
    """Check a value for a libdrmaa that splits native options at every space, and return it."""
    if re.search(r"\s", word):
        raise ValueError(f"This libdrmaa cannot take a native option with a space: {word!r}")
    return word
