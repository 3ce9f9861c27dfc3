"""A site's commands lag, lie, block and die half-way. No job is doubled, and none is left."""

import contextlib
import signal
from pathlib import Path

import pytest
from cells import wait_until
from helpers import arrays, is_alive, keeper_of, keepers, names, states, stays

from dask_drmaa import BatchSystemError, LibraryLoadError

pytestmark = pytest.mark.on("slurm")

HOLD = {"jobSubmissionState": "drmaa_hold"}
EMPTY = {"squeue": "", "condor_q": "", "qstat": "<job_info><queue_info/><job_info/></job_info>"}
#: Shell that sets ``n`` to the number of this call.
COUNT = 'echo >> "$0.calls"; n=$(wc -l < "$0.calls")\n'


@contextlib.contextmanager
def qstat_defaults(cell, text):
    path = cell.root / "default/common/sge_qstat"
    path.write_text(f"{text}\n")
    try:
        yield
    finally:
        path.unlink()


def calls_of(name):
    path = Path("bin", f"{name}.calls")
    return len(path.read_text()) if path.exists() else 0


@pytest.mark.on("batch")
@pytest.mark.parametrize("lies", ["n % 3 == 0", "n % 3 != 0"])
def test_absence_from_a_poll_ends_nothing(system, commands, warned, lies):
    for name, empty in EMPTY.items():
        lie = f"[[ $1 != @(--version|-Bf) ]] && (( {lies} ))"  # PBS asks these two at the start
        commands(name, f'{COUNT}if {lie}; then echo "{empty}"; else exec $real "$@"; fi')
    cluster = system.cluster(template=HOLD, n_workers=2)
    wait_until(lambda: sum(map(calls_of, EMPTY)) >= 7)
    assert set(system.queue()) == set(cluster.jobs)
    assert (states(cluster), warned()) == (["held"] * 2, [])
    cluster.close()
    assert not system.queue()


def test_a_cached_poll_doubles_no_job(system, commands):
    commands("squeue", f'{COUNT}[ -e fresh ] && exec $real "$@"; true')
    cluster = system.cluster(template=HOLD, n_workers=2)
    wait_until(lambda: calls_of("squeue") >= 7)
    Path("fresh").touch()
    wait_until(lambda: states(cluster) == ["held"] * 2)
    assert set(system.queue()) == set(cluster.jobs)


@pytest.mark.parametrize("words", ["echo 'not now'; exit 3", "kill -KILL $$", "exit 0"])
@pytest.mark.parametrize("ends_by", ["scale", "close", "death"])
def test_a_cancellation_is_repeated_until_the_jobs_are_gone(system, commands, words, ends_by):
    commands("scancel", f'{COUNT}if (( n <= 2 )); then {words}; fi; exec $real "$@"')
    if ends_by == "death":
        driver = system.driver(f"c = DRMAACluster({HOLD}, n_workers=2); time.sleep(600)")
        wait_until(system.queue)
        driver.kill()
        wait_until(lambda: not system.queue())
    else:
        cluster = system.cluster(template=HOLD)
        job_ids = cluster.start_workers(2)
        cluster.close() if ends_by == "close" else cluster.stop_workers(job_ids, sync=True)
        assert not system.queue()
    assert calls_of("scancel") == 3


@pytest.mark.parametrize(("lost", "status"), [(3, 1), (1, 0)])
def test_a_cancellation_is_repeated_although_no_poll_shows_the_jobs(system, commands, lost, status):
    commands("squeue", "true")
    commands("scancel", f'{COUNT}(( n > {lost} )) && exec $real "$@"; echo Busy; exit {status}')
    with system.cluster(template=HOLD) as cluster:
        cluster.start_workers(2)
    assert not system.queue()


ODD_ANSWERS = {
    "lost": '$real "$@" >/dev/null; echo "sbatch: error: Unexpected message received" >&2; exit 1',
    "denied": '$real "$@" >/dev/null; echo "the accounting hook failed" >&2; exit 2',
    "reworded": 'echo "Submitted batch job $($real "$@")"',
    "chatty": 'echo 2026; $real "$@"',
    "numbers": 'echo "Job $($real "$@") is queued. Core hours left:"; echo 48213',
}


@pytest.mark.parametrize("own", ["", "--comment=mine"], ids=["tagged", "own-comment"])
@pytest.mark.parametrize("answer", ODD_ANSWERS)
def test_jobs_behind_an_odd_answer_are_adopted(system, commands, warned, answer, own):
    commands("sbatch", ODD_ANSWERS[answer])
    cluster = system.cluster(template=HOLD, job_extra_directives=own)
    assert set(cluster.start_workers(2)) == set(system.queue()) == set(cluster.jobs)
    cluster.close()
    assert (len(cluster.jobs), warned(), keepers()) == (2, [], [])


def test_jobs_behind_a_wrappers_refusal_are_swept_up_when_a_poll_shows_them(system, commands):
    commands("sbatch", ODD_ANSWERS["denied"])
    commands("squeue", '[ -e fresh ] && exec $real "$@"; true')
    with system.cluster(template=HOLD) as cluster, pytest.raises(BatchSystemError, match="hook"):
        cluster.start_workers(2)
    assert len(system.queue()) == 2
    Path("fresh").touch()
    wait_until(lambda: not system.queue())


def test_a_poll_in_another_format_is_no_empty_queue(system, commands, warned):
    commands("squeue", '[ -e mended ] && exec $real "$@"; exec $real -h')
    cluster = system.cluster(template=HOLD, n_workers=2)
    wait_until(lambda: warned("cannot be read"))
    Path("mended").touch()
    wait_until(lambda: states(cluster) == ["held"] * 2)
    assert len(cluster.jobs) == 2


@pytest.mark.on("slurm", "htcondor", "pbs-commands")
def test_a_submission_that_a_wrapper_repeats_leaves_no_second_array(system, commands):
    for name in ("sbatch", "qsub"):
        commands(name, '$real "$@" >/dev/null; exec $real "$@"')
    commands("condor_submit", 'job=$(cat); $real "$@" <<< $job >/dev/null; $real "$@" <<< $job')
    cluster = system.cluster(template=HOLD)
    job_ids = cluster.start_workers(2)
    wait_until(lambda: len(cluster.jobs) == 4 and set(system.queue()) == set(job_ids))


@pytest.mark.on("gridengine", "slurm", "pbses")
@pytest.mark.parametrize("ends_by", ["close", "death"])
def test_the_last_sweep_takes_all_with_the_clusters_tag_and_nothing_else(system, ends_by):
    neighbour = system.cluster(template=HOLD, job_name="same").start_workers()
    driver = system.driver(
        f"""
        cluster = DRMAACluster({HOLD}, job_name="same")
        cluster.stop_workers(cluster.start_workers(), sync=True)
        cluster.loop.add_callback(cluster.controller._runtime._polling.task.cancel)
        print(cluster.name); input(); cluster.close()
        """
    )
    tag, keeper = f"dask-{driver.stdout.readline().strip()}-1", keeper_of(driver)
    if system.name == "slurm":
        system.cell.run("sbatch", "-H", "-a1-2", f"--comment={tag}", "--wrap=true")
    elif system.name.startswith("pbs"):
        system.cell.run("qsub", *f"-f -h -J 1-2 -N same -- /bin/true {tag}".split())
    else:
        system.cell.run("qsub", *f"-h -t 1-2 -N same -ac dask_drmaa={tag} -b y true".split())
    assert len(system.queue()) == 3
    driver.communicate("\n", timeout=60) if ends_by == "close" else driver.kill()
    wait_until(lambda: not is_alive(keeper))
    assert list(system.queue()) == neighbour


@pytest.mark.on("gridengine", "slurm", "pbs")
def test_a_blocked_submission_holds_up_no_cancellation(system, commands, tmp_path):
    cancel_beside_a_blocked_submission(system, commands, tmp_path)


@pytest.mark.on("gridengine")
def test_it_holds_up_none_with_libdrmaa_alone_either(system, commands, tmp_path):
    with qstat_defaults(system.cell, "-q all.q"):
        cancel_beside_a_blocked_submission(system, commands, tmp_path)


def cancel_beside_a_blocked_submission(system, commands, tmp_path):
    block = f"[ -e {tmp_path}/block ] && touch {tmp_path}/blocked\n"
    block += f"while [ -e {tmp_path}/block ]; do sleep 0.1; done\n"
    commands("qsub" if system.name == "pbs" else "sbatch", f'{block}exec $real "$@"')
    if system.name == "gridengine":  # whose site checks submissions with a script
        replies = "case $word in\nSTART) echo STARTED;;\nQUIT) exit;;\nBEGIN)"
        commands(
            "jsv", f"while read word _; do {replies} {block}echo RESULT STATE ACCEPT;; esac; done"
        )
        system.stack.enter_context(system.cell.configured(jsv_url=tmp_path / "bin/jsv"))
    cluster = system.cluster(template=HOLD, batch_timeout="10m")
    first = cluster.start_workers(2)
    Path("block").touch()
    try:
        cluster.add_pool("second").scale(1)
        wait_until(Path("blocked").exists)
        cluster.scale(0)
        wait_until(lambda: not set(first) & set(system.queue()), 30)
    finally:
        Path("block").unlink()
    wait_until(lambda: len(cluster.workers) == 1 and set(cluster.workers) == set(system.queue()))


def test_a_submission_that_is_lost_in_an_outage_brings_no_second_warning(system, commands, warned):
    for name in ("sbatch", "squeue"):
        commands(name, '[ -e outage ] && { echo Unable to contact >&2; exit 1; }; exec $real "$@"')
    cluster, _ = system.running(1)
    Path("outage").touch()
    cluster.scale(2)
    wait_until(lambda: warned("Cannot reach"))
    Path("outage").unlink()
    cluster.wait_for_workers(2, timeout=90)
    assert len(warned()) == 1


def test_a_submission_that_blocks_does_not_outlive_a_killed_driver(system, commands):
    commands("sbatch", "echo $$ > pid; while :; do sleep 0.1; done")
    driver = system.driver("c = DRMAACluster(n_workers=1); time.sleep(600)")
    wait_until(Path("pid").exists)
    [command] = [child for child in keeper_of(driver).children() if child.name() == "sbatch"]
    driver.send_signal(signal.SIGKILL)
    wait_until(lambda: not is_alive(command), 20)


def test_a_full_controller_gives_the_limit_warning_and_takes_what_fits(system, monkeypatch, warned):
    with type(system.cell)(MaxJobCount=6) as cell:
        monkeypatch.setenv("SLURM_CONF", cell.env["SLURM_CONF"])
        with system.cluster(template=HOLD, n_workers=20) as cluster:
            wait_until(lambda: len(cluster.workers) >= 5)
            assert len(warned()) == len(warned("as room frees up")) == 1
            cluster.scale(0)
            wait_until(lambda: not cell.queue(), 20)


@pytest.mark.on("batch")
def test_the_steady_load_is_one_request_in_ten_seconds(system, calls, monkeypatch):
    monkeypatch.setattr("dask_drmaa.control.poller._Schedule.restart", settled)
    cluster, _ = system.running(2)
    with system.cell.full():
        for _ in range(3):
            cluster.start_workers(100, resources={"MORE": 1})
        seen = len(calls())
        wait_until(lambda: len(calls()) > seen)  # so requests are seen here
        seen = len(calls())
        # Grid Engine is also asked once for each array why it waits.
        stays(lambda: len(calls()) <= seen + 2 + 2 * (system.name == "gridengine"), 20)
        cluster.close()


def settled(schedule):
    """As it is half a minute after the last change."""
    schedule.backoff.shortest = schedule.backoff.longest
    schedule.due = 0 if schedule.due == float("inf") else schedule.due


def test_polls_that_look_for_submissions_put_off_no_later_one(system, monkeypatch):
    monkeypatch.setattr("dask_drmaa.control.poller._EARLY_LISTINGS", 0)
    cluster = system.cluster(template=HOLD)
    for _ in range(5):
        with pytest.raises(BatchSystemError, match="Invalid partition"):
            cluster.start_workers(queue="mian")
    cluster.start_workers()
    wait_until(lambda: states(cluster) == ["held"])


def test_sbatch_is_not_made_to_wait(system, monkeypatch):
    monkeypatch.setenv("SBATCH_WAIT", "1")
    assert len(system.cluster(template=HOLD, batch_timeout=10).start_workers(2)) == 2


def test_every_command_goes_to_the_cluster_that_sbatch_was_given(system, commands, monkeypatch):
    # A second cluster needs slurmdbd, so the commands note their choice and use this one.
    for name in ("sbatch", "squeue", "scancel", "scontrol"):
        note = f'echo "{name}:$SLURM_CLUSTERS" >> chosen'
        commands(name, f'{note}; unset SLURM_CLUSTERS SBATCH_CLUSTERS; exec $real "$@"')
    with monkeypatch.context() as patch:
        patch.setenv("SBATCH_CLUSTERS", "east,west")
        with pytest.raises(BatchSystemError, match="Name one"):
            system.cluster()
        patch.setenv("SBATCH_CLUSTERS", "east")
        with system.cluster(template=HOLD) as cluster:
            cluster.start_workers()
    chosen = set(Path("chosen").read_text().split())
    assert chosen == {"sbatch:east", "squeue:east", "scancel:east", "scontrol:east"}


@pytest.mark.on("slurm-drmaa")
def test_slurm_drmaa_is_refused_for_another_cluster(system, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(LibraryLoadError, match='backend="slurm"'):
        patch.setenv("SLURM_CLUSTERS", "east")
        system.cluster()


@pytest.mark.on("gridengine")
@pytest.mark.parametrize(("options", "hides"), [("-q other.q", True), ("-f -s r -u nobody", False)])
def test_default_options_of_qstat_hide_no_job(system, warned, options, hides):
    with qstat_defaults(system.cell, f"# -l arch=x\n{options}"):
        cluster, _ = system.running(1)
        [held] = cluster.start_workers(**HOLD)
        wait_until(lambda: cluster.jobs[held].state == "held")
        assert (len(arrays(cluster.jobs)), len(names(cluster))) == (2, 1)
        assert len(warned()) == len(warned("sge_qstat")) == hides


@pytest.mark.on("gridengine", "slurm", "pbs", "htcondor")
def test_a_listing_that_hangs_holds_up_no_cancellation(system, commands):
    for name in EMPTY:
        commands(
            name, '[ -e hang ] && touch hung; while [ -e hang ]; do sleep 0.1; done; $real "$@"'
        )
    cluster = system.cluster(template=HOLD, batch_timeout="10m")
    Path("hang").touch()
    try:
        cluster.start_workers(2)
        wait_until(Path("hung").exists)
        cluster.scale(0)
        wait_until(lambda: not system.queue(), 30)
    finally:
        Path("hang").unlink()


def test_a_worker_that_connects_before_sbatch_has_answered_is_waited_for_with_its_job(
    system, commands
):
    commands("sbatch", f'$real "$@"; until [ -e {Path.cwd()}/answer ]; do sleep 0.1; done')
    cluster = system.cluster(n_workers=1)
    wait_until(lambda: cluster.observed)
    with pytest.raises(TimeoutError):
        cluster.wait_for_workers(1, timeout=0.5)
    Path("answer").touch()
    cluster.wait_for_workers(1, timeout=60)
    assert set(cluster.workers) == cluster.observed
