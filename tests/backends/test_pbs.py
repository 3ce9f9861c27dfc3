"""The PBS session on a real OpenPBS.

With RECORD_OPENPBS=1, this renews the recorded answers that the unit tests replay.
"""

import json
import os
import re
from pathlib import Path

import pytest
from pbs_scenes import ANSWERS, SCRIPT, route, scenes

from dask_drmaa.backends import commands
from dask_drmaa.backends.pbs import session as pbs


@pytest.mark.on("pbs")
@scenes
def test_on_a_real_openpbs(system, scene, monkeypatch):
    def record(*command, real=commands.run):
        output = real(*command)
        # These variables hold only the submitter's directories.
        stdout = re.sub(r"(?m)^    Variable_List = .*\n(\t.*\n)*", "", output.stdout)
        answer = {
            "stdout": stdout.split("\n"),
            "stderr": output.stderr,
            "status": output.returncode,
        }
        answers.append({"command": " ".join(command), **answer})
        return output

    answers = []
    route(monkeypatch, record)
    Path("/run/3").unlink(missing_ok=True)
    SCRIPT.write_text('[ "$PBS_ARRAY_INDEX" = 1 ] && exit 3\ntouch /run/$PBS_ARRAY_INDEX; sleep 99')
    scene(pbs.PBSSession(), lambda step: step(system.cell))
    if os.environ.get("RECORD_OPENPBS"):
        (ANSWERS / f"{scene.__name__}.json").write_text(json.dumps(answers, indent=1) + "\n")
