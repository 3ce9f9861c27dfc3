"""Where a job's output goes, and whether the batch system or the job's script opens it."""

import os
import re
from pathlib import Path
from typing import Any

from ..batch.dialects import Dialect
from ..state.jobs import ID
from .files import ClusterFiles

#: By file descriptor: the template attribute, and the end of the file's name.
_LOGS = {1: ("outputPath", "out"), 2: ("errorPath", "err")}
_INDEX = r"\$drmaa_incr_ph\$|\$TASK_ID|%a|%I|\^array_index\^"
_PLACEHOLDERS = {
    r"\$JOB_ID|%A|%J|\$\(Cluster(Id)?\)": f"{ID}array",
    rf"{_INDEX}|\$\(Proc(Id|ess)\)": f"{ID}index",
}


class JobLogs:
    def __init__(self, dialect: Dialect, files: ClusterFiles) -> None:
        self._dialect, self._stem = dialect, files.logs / files.log_name
        #: By file descriptor: the usual path, and that of a node in a job of several.
        self.of_job = {fd: f"{self._stem}.{ID}job.{end}" for fd, (_, end) in _LOGS.items()}
        self.of_node = {
            fd: f"{self._stem}.{ID}job.node{ID}node.{end}" for fd, (_, end) in _LOGS.items()
        }
        self._script_opens = not (dialect.log_id and dialect.takes_path(str(files.logs)))

    def attributes(self, is_array: bool = True) -> dict[str, str]:
        """The usual paths, for a template."""
        dialect = self._dialect
        job_id = (dialect.log_id if is_array else dialect.plain_log_id) or "$DRMAA_JOB_ID"
        return {name: f":{self._stem}.{job_id}.{end}" for name, end in _LOGS.values()}

    def place(
        self, attributes: dict[str, Any], is_array: bool
    ) -> tuple[dict[int, str], dict[int, str]]:
        """Each log's path, and those that the script must open. It changes ``attributes`` to fit.

        The batch system opens them where it can: only then does a log also catch what goes wrong
        before the script starts, and why the job was killed.
        """
        paths, redirects = {}, {}
        joined, usual = attributes.get("joinFiles"), self.attributes(is_array)
        if not is_array:
            plain = dict(zip(self.attributes().values(), usual.values(), strict=True))
            for name in usual:
                given = attributes[name]
                attributes[name] = plain.get(given) or re.sub(_INDEX, "1", given)
        for fd, (name, _) in _LOGS.items():
            given = attributes["outputPath" if joined else name]
            if given in usual.values():
                paths[fd] = self.of_job[1 if joined else fd]
                if self._script_opens:
                    redirects[fd] = paths[fd]
            else:
                paths[fd] = _expanded(given, attributes["workingDirectory"])
                if self._dialect.site.dialect == "local":
                    redirects[fd] = paths[fd] = re.sub(f"{ID}(array|index)", f"{ID}job", paths[fd])
        for fd, (name, _) in _LOGS.items():
            path = "/dev/null" if fd in redirects else attributes[name]
            attributes[name] = path if re.match(r"[\w.-]*:", path) else f":{path}"
        return paths, redirects


def _expanded(drmaa_path: str, directory: str) -> str:
    path = re.sub(r"^[\w.-]*:", "", drmaa_path).replace("$drmaa_hd_ph$", f"{Path.home()}/")
    path = path.replace("$drmaa_wd_ph$", f"{directory}/")
    for pattern, mark in _PLACEHOLDERS.items():
        path = re.sub(pattern, mark, path)
    return os.path.join(directory, path)
