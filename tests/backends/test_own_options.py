"""A site books what the user wrote: as for a plain script, and through the user's own commands."""

import os
import re
import sys
from pathlib import Path

import pytest
from cells import wait_until
from helpers import states

from dask_drmaa import SubmissionError

HOLD = {"jobSubmissionState": "drmaa_hold"}
#: For each system: its command and directive, what is compared of a job's description, and cases.
#: A case has keywords, the lines of a script that mean the same, and the user's own lines.
SCRIPTS = {
    "slurm": (
        "sbatch #SBATCH",
        r"\b(?:Partition|Account|NumCPUs|NumTasks|MinMemory\w+|TimeLimit|Nice|Tres\w+|Mail\w+"
        r"|OverSubscribe|ExcNodeList)=\S+",
        [
            ({}, ["-c1"], ["--mail-type=END", "--mail-type FAIL", "--mail-user=me", "--nice=3"]),
            (
                {"queue": "all.q"},
                ["-c1"],
                ["--part=other.q  # it's faster", "-t 9", "-t5", "# -A old"],
            ),
            ({"cores": 4, "gpus": 2}, ["-n1", "-c4"], ["--gpus=1", "--gpus-per-task=1"]),
            ({"cores": 2, "memory": "1GiB"}, ["-c2"], ["--mem-per-c=300", "--tasks-per-node=2"]),
            ({"gpus": 2, "account": "a"}, ["-c1 -A a", "--gres=gpu:2"], ["--exclusive", "-xnode2"]),
        ],
    ),
    "gridengine": (
        "qsub #$",
        r"(?:account|mail_\w+|jid_predecessor_list.*|parallel environment|\w+_queue_list): .*"
        r"|(?:hard|soft) resource_list: .*",
        [
            ({}, [], ["-q all.q", "-q a*", "-m b", "-m e", "-M a@x", "-M b@x"]),
            ({"walltime": "1h"}, ["-l h_rt=1:00:00"], ["-soft -l h_rss=1G", "-q a*"]),
            ({"cores": 2}, ["-pe smp 2"], ["-l 'h_rss=1G h_rt=60'  # enough", "-l h_rt=90"]),
            ({"account": "a"}, ["-A a"], ["-hold_jid one", "-hold_jid two"]),
        ],
    ),
    "pbs": (
        "qsub #PBS",
        r"(?:queue|Account_Name|project|group_list|umask|Mail_\w+|Resource_List\.\w+) = .*",
        [
            ({}, ["-l select=1:ncpus=1"], ["-W group_list=root", "-W umask=022", "-m ae"]),
            ({"cores": 8, "gpus": 1}, ["-l ncpus=8,ngpus=1"], ["-l mem=32gb"]),
            ({"memory": "1GiB"}, ["-l ncpus=1,mem=1024mb"], ["-lngpus=1", "-qother"]),
            ({"gpus": 1}, ["-l ngpus=1"], ["-l nodes=1:ppn=2", "-l walltime=60", "-l walltime=90"]),
            ({"account": "a", "project": "p"}, ["-A a -P p"], ["-l select=1:ncpus=3"]),
        ],
    ),
}


@pytest.mark.on(*SCRIPTS)
def test_the_same_is_booked_as_for_the_lines_in_a_plain_script(system):
    words, facts, cases = SCRIPTS[system.name]
    command, directive = words.split()

    def booked(job_id):
        return sorted(re.findall(facts, system.cell.describe(job_id)))

    cluster = system.cluster(job_arrays=False)
    with system.cell.full():
        for keywords, same, own in cases:
            lines = [f"{directive} {line}\n" for line in same + own if not line.startswith("#")]
            Path("plain.sh").write_text("".join(["#!/bin/sh\n", *lines, "true\n"]))
            plain = re.search(r"\d+\S*", system.cell.run(command, "plain.sh"))[0]
            expected = booked(plain)
            system.cell.cancel(plain)
            [ours] = cluster.start_workers(job_extra_directives=own, **keywords)
            assert (booked(ours), len(expected) > 2) == (expected, True)
        cluster.close()


REFUSALS = {
    "slurm": ("sbatch", "--no-requeue|--comment", "Jobs must be requeueable, and have no comment"),
    "pbs": ("qsub", "-r n", "qsub: jobs must be rerunnable"),
}


@pytest.mark.on(*REFUSALS, "slurm+job")
def test_an_option_of_ours_that_the_site_refuses_is_left_out(system, commands, warned):
    command, options, words = REFUSALS[system.name]
    refusal = f"echo '{command}: invalid option: {words}' >&2; exit 1"
    commands(command, f'grep -qE -- "{options}" <<< "$*" && {{ {refusal}; }}; exec $real "$@"')
    cluster = system.cluster(template=HOLD, job_arrays=False)
    job_ids = cluster.start_workers(2) + cluster.start_workers(cores=2)
    assert set(system.queue()) == set(job_ids)
    [warning] = wait_until(warned)
    assert words in warning
    assert not re.search(options, cluster.job_script().partition("\n\n")[0])


@pytest.mark.on("slurm")
def test_a_refused_option_of_the_users_own_is_an_error(system, commands, warned):
    refusal = "echo 'sbatch: invalid option: no requeue' >&2; exit 1"
    commands("sbatch", f'[[ $* = *requeue* ]] && {{ {refusal}; }}; exec $real "$@"')
    with pytest.raises(SubmissionError, match="no requeue"):
        system.cluster(job_extra_directives="--no-requeue").start_workers()
    assert not warned()


@pytest.mark.on("htcondor")
def test_a_pool_with_cerns_rules_runs_our_jobs(system, warned):
    rules = {
        "SUBMIT_REQUEST_MISSING_UNITS": "error",
        "SUBMIT_REQUIREMENT_NAMES": "NoStream",
        "SUBMIT_REQUIREMENT_NoStream": "StreamOut =!= true && StreamErr =!= true",
        "SUBMIT_REQUIREMENT_NoStream_REASON": '"stream_out and stream_err are not supported"',
    }
    with system.cell.configured(**rules):
        cluster, client = system.running(1, job_extra_directives={"+MaxRuntime": 600})
    assert client.submit(abs, -1).result() == 1
    assert len(warned()) == len(warned("stream_error and stream_output")) == 1
    [job] = cluster.workers.values()
    assert job.status.walltime == 600


OWN_COMMANDS = {
    "slurm": ("sbatch --nice=7", "Nice=7", "scancel"),
    "gridengine": ("qsub -A mine", r"account: +mine", "qdel"),
    "pbs": ("qsub -A mine", "Account_Name = mine", "qdel"),
    "htcondor": ("condor_submit priority=7", "JobPrio = 7", "condor_rm"),
}


@pytest.mark.on(*OWN_COMMANDS)
def test_the_users_own_commands_submit_and_cancel(system, commands, warned):
    submit, fact, cancel = OWN_COMMANDS[system.name]
    # As over ssh, where a shell reads the arguments again. Many wrappers pass on only the first.
    commands("my-submit", f'exec sh -c "{submit} $1"')
    commands("my-cancel", f'echo "$@" >> cancelled; exec {cancel} "$@"')
    template = {"submitCommand": "my-submit", "cancelCommand": "my-cancel"}
    cluster, client = system.running(1, template=template, cores=2, walltime="1h")
    [job] = cluster.workers.values()
    assert re.search(fact, system.cell.describe(job.job_id))
    assert client.submit(os.getenv, "DRMAA_JOB_ID").result() == job.job_id
    assert "started on" in Path(job.stderr).read_text()
    wait_until(lambda: (job.status.granted_walltime or 0) == pytest.approx(3600, abs=60))
    held = cluster.start_workers(2, **HOLD)
    wait_until(lambda: states(cluster) == ["held", "held", "running"])
    cluster.stop_workers(held, sync=True)
    assert re.match(r"\d+", held[0])[0] in Path("cancelled").read_text()
    assert (list(system.queue()), warned()) == ([job.job_id], [])


@pytest.mark.on("slurm")
@pytest.mark.parametrize(("command", "warnings"), [("no-such", 1), ("hangs", 1), ("true", 0)])
def test_a_cancel_command_that_does_not_work_leaves_no_job(
    system, commands, warned, command, warnings
):
    commands("hangs", "exec sleep 600")
    cluster = system.cluster(template={**HOLD, "cancelCommand": command}, batch_timeout=6)
    cluster.stop_workers(cluster.start_workers(2), sync=True)
    assert not system.queue()
    assert len(warned()) == len(warned(command)) == warnings


@pytest.mark.on("slurm")
def test_the_keeper_uses_the_cancel_command_after_the_driver_has_died(system, commands):
    commands("my-cancel", 'touch used; exec scancel "$@"')
    template = {**HOLD, "cancelCommand": "my-cancel"}
    driver = system.driver(f"c = DRMAACluster({template}, n_workers=2); time.sleep(600)")
    wait_until(system.queue)
    driver.kill()
    wait_until(lambda: not system.queue())
    assert Path("used").exists()


@pytest.mark.on("gridengine")
def test_a_relative_working_directory_stays_where_it_was_meant(system, tmp_path, monkeypatch):
    def directory(**overrides):
        [job_id] = cluster.start_workers(**overrides)
        return re.search(r"cwd: +(\S+)", system.cell.describe(job_id.partition(".")[0]))[1]

    cluster = system.cluster(template={**HOLD, "workingDirectory": "work"})
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert directory() == f"{tmp_path}/work"
    assert directory(job_extra_directives="-wd native") == f"{tmp_path}/native"
    cluster.template["workingDirectory"] = "later"
    monkeypatch.chdir(sys.prefix)
    assert directory() == f"{tmp_path}/elsewhere/later"


@pytest.mark.on("gridengine")
def test_a_job_waits_for_the_first_host_of_a_site_in_a_cloud(system, warned, monkeypatch):
    with type(system.cell)() as cell:
        for name, value in cell.env.items():
            monkeypatch.setenv(name, value)
        cell.run("qconf", "-rattr", "queue", "hostlist", "NONE", "all.q")
        cell.kill("node")
        cell.run("qconf", "-de", cell.host)
        with system.cluster(n_workers=1) as cluster:
            wait_until(lambda: warned("no queue has a host"))
            assert cell.queue() == dict.fromkeys(cluster.jobs, "queued")
