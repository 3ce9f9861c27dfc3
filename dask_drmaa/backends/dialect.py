"""Translate a job's keywords into a batch system's native options, beside the user's own.

All of the user's options are passed on in their order, so that the batch system combines them as
it would in a script. Each replaces only the generated option that has the same key.
"""

import os
import re
import shlex
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import ClassVar

from ..errors import UNUSED_NODES, SubmissionError
from .jobs import IdFormat
from .launchers import Launcher
from .options import NativeRequest, Option, Options, by_key, without_comment
from .requests import JobRequest, Site, Submission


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
    submit_command: ClassVar[str] = ""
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
    #: What to do about a refusal that matches one of these patterns.
    refusal_advice: ClassVar[Mapping[str, str]] = {}

    # Native options, by their keys

    #: Options that the user may not give, as they would change what is submitted, or its id.
    reserved: ClassVar[tuple[str, ...]] = ()
    #: Advice for a user who gives one of those.
    instead: ClassVar[Mapping[str, str]] = {}
    #: Other spellings of a key.
    aliases: ClassVar[Mapping[str, str]] = {}
    #: Options that mean the same as a template attribute. The user's value replaces the attribute.
    attributes: ClassVar[Mapping[str, str]] = {}
    #: Flags whose value is a list of separate requests, each with the list's separator.
    lists: ClassVar[Mapping[str, str]] = {}
    #: Those of the ``lists`` that a script can hold only once.
    single_lists: ClassVar[tuple[str, ...]] = ()
    #: Options that add to earlier ones with the same key, even from another source.
    repeatable: ClassVar[tuple[str, ...]] = ()
    #: Generated options that no keyword has asked for, so that a job can do without them. Each has
    #: a pattern that matches the refusal of a site which does not allow it.
    extras: ClassVar[Mapping[str, str]] = {}
    #: The extra in which the session puts a submission's tag, if its jobs can be found without.
    tag_flag: ClassVar[str] = ""
    #: Matches a word in which a flag and its value are written together. It has a group for each.
    attached: ClassVar[str] = r"(?!)"

    def __init__(self, site: Site) -> None:
        self.site = site

    def translate(self, job: JobRequest, refused: Collection[str] = ()) -> NativeRequest:
        """Return the request for ``job``, without those ``extras`` that the site has refused."""
        own = [self.complete(option, job) for option in self._own_options(job)]
        given = by_key(own)
        attributes = {
            name: given[key].value for key, name in self.attributes.items() if key in given
        }
        lines = [line for line in self.generate(job, given) if not job.skips(line)]
        generated = [it for it in self.read(lines) if it.key not in (*given, *refused)]
        options = [*generated, *(option for option in own if option.key not in self.attributes)]
        warnings = list(self.warnings(given, job))
        if job.nodes == 1 and self.spans_nodes(by_key(options)):
            warnings.append(UNUSED_NODES)
        merged, extras = self._merge(options, self.lists), by_key(generated).keys() & self.extras
        if self.tag_flag not in ("", *given, *refused) and self.site.backend != "drmaa":
            extras.add(self.tag_flag)
        return NativeRequest(
            self.render(merged),
            tuple(map(self.spell, self._merge(options, self.single_lists))),
            tuple(word for option in merged for word in self.arguments(option)),
            self.walltime(by_key(options), job),
            self.memory(given, job),
            tuple(warnings),
            attributes,
            tuple(sorted(extras)),
        )

    def _own_options(self, job: JobRequest) -> list[Option]:
        """Return the user's options. Those of a later source replace those of an earlier one."""
        own: list[Option] = []
        for source in job.option_sources:
            later = self.read("\n".join(source).splitlines())
            replaced = by_key(later).keys() - set(self.repeatable)
            own = [*(option for option in own if option.key not in replaced), *later]
        self.check_reserved(own)
        return own

    def check_reserved(self, options: Iterable[Option]) -> None:
        """Raise ``ValueError`` if one of these options is ``reserved``."""
        for option in options:
            if option.key in self.reserved:
                name = option.key if " " in option.key else option.flag
                advice = self.instead.get(option.key, "Leave it out.")
                raise ValueError(f"The native option {name} cannot be used for workers. {advice}")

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
            # "Please wait" is no longer true if a refusal with another cause follows.
            asks_to_wait = rf"please wait.*(\n.*({cls.vague_refusal}).*)?\s*\Z"
            passes = re.search(f"{cls.retryable}|{asks_to_wait}", words, re.IGNORECASE)
            error.retryable = error.at_limit or bool(passes)
            maybe_arrays = re.search(f"array|{cls.vague_refusal}", words, re.IGNORECASE)
            error.blames_arrays = not error.retryable and bool(maybe_arrays)
        for pattern, advice in cls.refusal_advice.items():
            if re.search(pattern, words):
                error.args = (f"{error}\n{advice}",)
        return error

    @classmethod
    def takes_path(cls, path: str) -> bool:
        """Return whether ``path`` can be given to the batch system without being mangled."""
        return bool(re.fullmatch(cls.plain_path, path))

    # What each batch system says in its own way

    def generate(self, job: JobRequest, given: Options) -> Iterator[str]:
        """Yield native options for ``job``. The ``given`` ones will replace any with their keys."""
        return iter(())

    def complete(self, option: Option, job: JobRequest) -> Option:
        """Return one of the user's options, with any keyword added that has to go inside it."""
        return option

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

    def check_submit_command(self, command: Sequence[str]) -> None:
        """Raise ``ValueError`` if the user's own submit command has a ``reserved`` option."""
        # Options before the batch system's own command, as in "ssh -t login sbatch", are not its.
        names = [os.path.basename(word) for word in command]
        if self.submit_command in names:
            arguments = command[names.index(self.submit_command) + 1 :]
            self.check_reserved(self.read([shlex.join(arguments)]))

    def check_script(self, script: bytes) -> None:
        """Raise ``ValueError`` if the batch system would not take this job script."""

    def granted_gpus(self, job: JobRequest) -> list[str]:
        """Return lines of bash that set ``drmaa_gpus`` to the devices that the job was granted."""
        return []

    def can_find(self, native: str) -> bool:
        """Return whether a poll can find a submission with these options, if its ids are lost."""
        return self.site.searchable

    # Reading and writing options

    def header(self, submission: Submission) -> list[str]:
        """Return the whole request, as it would stand at the head of a script written by hand."""
        options = [*map(self.show, self.template_options(submission)), *submission.directives]
        return [f"{self.directive} {option}".replace("\n", r"\n") for option in options]

    def show(self, words: tuple[str, ...]) -> str:
        """Write one of ``template_options`` as text."""
        return shlex.join(words)

    def read(self, lines: Sequence[str]) -> list[Option]:
        """Return the options in these lines, as the batch system would read them from a script."""
        options: list[Option] = []
        for line in lines:
            try:
                options += self.parse(line)
            except ValueError as error:
                raise ValueError(f"Bad native option {line!r}: {error}") from None
        return options

    def parse(self, line: str) -> Iterator[Option]:
        """Yield the options in one line, which may start as a line of a script's header does."""
        groups: list[list[str]] = []
        for word in shlex.split(without_comment(line.lstrip().removeprefix(self.directive))):
            if together := re.fullmatch(self.attached, word, re.DOTALL):
                groups.append([part for part in together.groups() if part is not None])
            elif re.match(r"--?[A-Za-z@]", word):
                groups.append([word])
            elif groups:
                groups[-1].append(word)
            else:
                raise ValueError("it does not start with a flag")
        for flag, *values in groups:
            if flag not in self.lists:
                yield Option(self.key(flag, " ".join(values)), flag, tuple(values))
                continue
            for name, item in self.items(flag, " ".join(values)):
                key = f"{flag} {name}"
                yield Option(self.aliases.get(key, key), flag, (item,))

    def key(self, flag: str, text: str) -> str:
        """Return the key of an option that is not among the ``lists``. ``text`` is its value."""
        return self.aliases.get(flag, flag)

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

    def _merge(self, options: Iterable[Option], flags: Collection[str]) -> list[Option]:
        """Merge all options that share one of these ``lists`` into one, and put those last."""
        merged = []
        listed: dict[str, list[str]] = {}
        for option in options:
            if option.flag in flags:
                listed.setdefault(option.flag, []).append(option.value)
            else:
                merged.append(option)
        return merged + [Option(flag, flag, (self.join(flag, listed[flag]),)) for flag in listed]
