"""The PBS session on the answers that a real OpenPBS has given."""

import json
from types import SimpleNamespace

from pbs_scenes import ANSWERS, route, scenes

from dask_drmaa.backends import commands
from dask_drmaa.backends.pbs import session as pbs


@scenes
def test_on_its_recorded_answers(scene, monkeypatch):
    def replay(*command):
        answer = SimpleNamespace(**answers.pop(0))
        assert " ".join(command) == answer.command
        return commands.Output(command, answer.status, "\n".join(answer.stdout), answer.stderr)

    answers = json.loads((ANSWERS / f"{scene.__name__}.json").read_text())
    route(monkeypatch, replay)
    monkeypatch.setattr(pbs, "user", lambda: "root")
    scene(pbs.PBSSession(), lambda step: None)
    assert not answers
