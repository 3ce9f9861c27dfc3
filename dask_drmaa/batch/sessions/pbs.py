"""PBS Pro's commands, for what pbs-drmaa cannot tell: why a job waits."""

import re

from ..jobs import Report, State, hopeless
from ..requests import Site
from .commands import CommandSession, ask, run


class PBSSession(CommandSession):
    list_command = "qstat"
    site = Site("drmaa", "pbspro")

    def explain(self, job_id: str) -> Report:
        # Long values go on in lines that start with a tab.
        status = run("qstat", "-f", job_id).stdout.replace("\n\t", "")
        comment = "".join(re.findall(r"(?m)^\s+comment = (.*)", status))
        if comment.startswith("Can Never Run"):
            return hopeless(self.with_queues(comment))
        return Report(State.QUEUED, detail=comment)

    def queues(self) -> dict[str, str]:
        """A node that names no queue serves all."""
        nodes = [
            dict(re.findall(r"(?m)^\s+(?:resources_available\.)?(\w+) = (.*)", node))
            for node in ask("pbsnodes", "-a").split("\n\n")
        ]
        queues = {}
        for name in re.findall(r"(?m)^Queue: (\S+)", ask("qstat", "-Qf")):
            own = [node for node in nodes if node.get("queue", name) == name]
            node = max(own, key=lambda node: int(node.get("ncpus", 0)), default={})
            sizes = [f"{key}={node[key]}" for key in ("ncpus", "mem", "ngpus") if key in node]
            queues[name] = ", ".join(sizes)
        return queues
