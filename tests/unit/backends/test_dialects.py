"""Native options as text. For lsf-drmaa and Torque, this is all the testing there is."""

import contextlib
import subprocess

import pytest

from dask_drmaa import LibraryLoadError, SubmissionError
from dask_drmaa.backends.gridengine.dialect import SiteConfig
from dask_drmaa.backends.jobs import indices
from dask_drmaa.backends.registry import DIALECTS, recognise
from dask_drmaa.backends.requests import Site
from dask_drmaa.config import options
from dask_drmaa.config.job import resolve

FULL = {"cores": 4, "memory": "8GiB", "walltime": "2h", "queue": "q", "account": "a", "gpus": 1}
GIB = 2**30


def request(dialect, *native, backend="drmaa", system="", site=None, **keywords):
    site = site or {"environments": ("smp",), "resources": {"m_mem_free": "YES", "gpu": "JOB"}}
    config = SiteConfig(**site) if dialect == "gridengine" else None
    speaker = DIALECTS[dialect](Site(backend, dialect, system, config=config))
    job = options.parse({**keywords, "job_extra_directives": native})[1]
    return speaker.translate(resolve(job, {}).request)


@pytest.mark.parametrize(
    ("drms_info", "dialect"),
    [
        *[(name, "gridengine") for name in ("SGE 8.1.9", "GE 6.2u5", "OGS/GE 2011.11p1")],
        *[(name, "gridengine") for name in ("UGE 8.6.12", "AGE 2023.1", "OCS 9.0.1", "GCS 9.0.1")],
        ("SLURM 22.05.8", "slurm"),
        ("IBM Spectrum LSF 10.1.0.0", "lsf"),
        ("PBS Professional", "pbspro"),
        ("Torque", "torque"),
        ("Torque/PBS", "torque"),
    ],
)
def test_libraries_are_recognised(drms_info, dialect):
    assert recognise(drms_info).name == dialect


def test_an_unknown_library_says_how_to_name_its_dialect():
    with pytest.raises(LibraryLoadError, match=r"'GENIUS 1'.*dialect=, one of 'gridengine'"):
        recognise("GENIUS 1")


@pytest.mark.parametrize(
    ("dialect", "native"),
    [
        ("gridengine", "-r n -q q -A a -pe smp 4 -l h_rt=2:00:00,gpu=1,m_mem_free=2048M"),
        (
            "lsf",
            "-rn -n 4 -q q -P a -W 2:00 "
            '-R "span[hosts=1] rusage[mem=8192MB/host:ngpus_physical=1]"',
        ),
        ("pbspro", "-r n -q q -A a -l walltime=2:00:00,select=1:ncpus=4:mem=8192mb:ngpus=1"),
        ("torque", "-r n -q q -A a -l walltime=2:00:00,nodes=1:ppn=4:gpus=1,mem=8192mb"),
    ],
)
def test_a_full_request(dialect, native):
    made = request(dialect, **FULL)
    assert (made.native, made.walltime, made.warnings) == (native, 7200, ())


@pytest.mark.parametrize(
    ("dialect", "given", "memory"),
    [
        ("gridengine", "-l m_mem_free=2048M", 8 * GIB),
        ("gridengine", "-pe smp 2 -l m_mem_free=2048M", 4 * GIB),
        ("slurm", "--mem-per-cpu=1G", 4 * GIB),
        ("slurm", "-c 2 --mem-per-cpu=1G", 2 * GIB),
        ("pbspro", "-l select=1:ncpus=4:mem=8192mb", 8 * GIB),
        ("torque", "-l mem=8192mb", 8 * GIB),
        *[(dialect, "", None) for dialect in ("gridengine", "slurm", "lsf", "pbspro", "torque")],
    ],
)
def test_only_the_users_own_request_for_memory_is_read_back(dialect, given, memory):
    assert request(dialect, given, **FULL).memory == memory


@pytest.mark.parametrize(
    ("dialect", "env", "job_id"),
    [
        ("lsf", {"LSB_JOBID": "123", "LSB_JOBINDEX": "4"}, "123[4]"),
        ("pbspro", {"PBS_JOBID": "123.server"}, "123.server"),
    ],
)
def test_a_job_spells_its_id_as_the_library_does(dialect, env, job_id):
    command = ["/bin/bash", "-c", f'printf %s "{DIALECTS[dialect].job_id}"']
    assert subprocess.check_output(command, env=env, text=True) == job_id


@pytest.mark.parametrize(
    ("dialect", "given", "present", "absent"),
    [
        ("gridengine", "-l h_rt=600,ssd=1", "gpu=1,m_mem_free=2048M,h_rt=600,ssd=1", "2:00"),
        ("gridengine", "#$ -pe big 8", "-pe big 8 -l h_rt=2:00:00,gpu=1,m_mem_free=1024M", "smp"),
        ("gridengine", "-l vf=1G", "vf=1G", "m_mem_free"),
        ("gridengine", "-soft -q fast -hard -p -10", "-soft -q fast -hard -p -10", "-hard -hard"),
        ("slurm", "-pshort", "-p short", "--partition"),
        ("slurm", "--mem-per-cpu 1G", "--mem-per-cpu=1G", "--mem="),
        ("slurm", "--gpus=2", "--gpus=2", "--gres"),
        ("slurm", "--gres=tmp:10", "--gres=gpu:1,tmp:10", "--gres=tmp"),
        (
            "lsf",
            '-R "rusage[mem=5] select[ssd]"',
            "select[ssd] span[hosts=1] rusage[ngpus_physical=1:mem=5]",
            "MB",
        ),
        ("pbspro", "-l select=1:ncpus=8", "select=1:ncpus=8", "ncpus=4"),
        ("pbspro", "-l nodes=1:ppn=8", "nodes=1:ppn=8", "select"),
    ],
)
def test_the_users_option_wins(dialect, given, present, absent):
    native = request(dialect, given, **FULL).native
    assert present in native
    assert absent not in native


@pytest.mark.parametrize(
    ("dialect", "backend", "given", "seconds"),
    [
        ("gridengine", "drmaa", "-l h_rt=600", 600),
        ("gridengine", "drmaa", "-l s_rt=1:00:00", 3600),
        ("gridengine", "drmaa", "-l h_rt=INFINITY", None),
        ("slurm", "slurm", "--time=90", 5400),
        ("slurm", "slurm", "-t 1:30", 90),
        ("slurm", "drmaa", "--time=1:30", 5400),
        ("slurm", "slurm", "--time=2-3", 51 * 3600),
        ("slurm", "slurm", "--time=0", None),
        ("lsf", "drmaa", "-W 1:30", 5400),
        ("torque", "drmaa", "-l walltime=00:10:00", 600),
    ],
)
def test_handovers_follow_the_time_limit_that_was_really_asked_for(
    dialect, backend, given, seconds
):
    assert request(dialect, given, backend=backend, walltime="2h").walltime == seconds


def test_limits_are_rounded_up():
    assert "--time=0:02:00 --mem=954" in request("slurm", walltime="61s", memory="1GB").native
    assert "--time=48:00:00" in request("slurm", walltime="2-00:00:00").native
    assert "-W 0:02" in request("lsf", walltime="61s").native


@pytest.mark.parametrize(
    ("release", "gres"),
    [("20.11.9", "gpu:2"), ("22.05.8", "gres:gpu:2"), ("24.11.5", "gres/gpu:2")],
)
def test_slurm_drmaa_gets_gpus_as_its_controller_spells_them(release, gres):
    assert request("slurm", system=f"SLURM {release}", gpus=2).native.endswith(f"--gres={gres}")


def test_generated_options_can_be_skipped():
    assert "--mem" not in request("slurm", **FULL, job_directives_skip=["--mem"]).native
    bare = {"environments": None}
    assert request("gridengine", site=bare, cores=4, job_directives_skip="-pe").native == "-r n"
    with pytest.raises(ValueError, match=r"qconf did not answer.*parallel_environment="):
        request("gridengine", site=bare, cores=4)


@pytest.mark.parametrize(
    ("dialect", "given"),
    [
        ("lsf", "-R span[ptile=2]"),
        ("pbspro", "-l select=2:ncpus=4"),
        ("torque", "-l nodes=12:ppn=1"),
    ],
)
def test_several_nodes_bring_a_warning(dialect, given):
    assert "only the first" in request(dialect, given, cores=4).warnings[0]


def test_torques_own_library_refuses_what_it_would_ignore():
    assert request("torque", system="Torque/PBS").walltime is None
    with pytest.raises(ValueError, match="silently ignores"):
        request("torque", system="Torque/PBS", cores=2)


def test_text_in_a_native_option_stays_one_word():
    assert request("slurm", "--comment='a; b'", backend="slurm").native.endswith("--comment='a; b'")
    with pytest.raises(ValueError, match="with a space"):
        request("slurm", "--comment='a --mem=1'")
    with pytest.raises(ValueError, match="name = value"):
        request("htcondor", "queue 1000")


@pytest.mark.parametrize(
    ("dialect", "words", "kind"),
    [
        ("lsf", "Submission failed: 'Pending job threshold reached'", "retryable"),
        ("lsf", "Job array index too large", "too large"),
        ("lsf", "No such queue", "final"),
        ("pbspro", "would exceed queue workq's per-user limit", "retryable"),
        ("torque", "Maximum number of jobs already in queue for user", "retryable"),
        ("slurm", "AssocMaxSubmitJobLimit", "retryable"),
        ("slurm", "QOSMaxWallDurationPerJobLimit Job violates accounting/QOS policy "
                  "(job submit limit, user's size and/or time limits)", "final"),
        ("slurm", "Rate limit exceeded, please retry later", "retryable"),
        ("slurm", "Batch job submission failed: System submissions disabled", "retryable"),
        ("slurm", "give --account and try again\nInvalid account or account/partition", "final"),
        ("htcondor", "Number of submitted jobs would exceed MAX_JOBS_PER_OWNER", "retryable"),
    ],
)  # fmt: skip
def test_a_refusal_is_passing_or_final(dialect, words, kind):
    error = DIALECTS[dialect].refusal(words)
    assert type(error) is SubmissionError
    assert (error.retryable, error.too_large) == (kind == "retryable", kind == "too large")
    assert words in str(error)


@pytest.mark.parametrize("given", ["max_idle = 5", "MAX_MATERIALIZE = 5"])
def test_htcondor_may_not_hold_back_the_jobs_of_an_array(given):
    with pytest.raises(ValueError, match="cannot be used for workers"):
        request("htcondor", given)


@pytest.mark.parametrize(
    ("dialect", "job_id", "parsed"),
    [
        ("gridengine", "34.2", ("34", 2)),
        ("slurm", "34_2", ("34", 2)),
        ("htcondor", "34.0", ("34", 0)),
        ("lsf", "34[2]", ("34", 2)),
        ("pbspro", "34[2].a.org", ("34[].a.org", 2)),
        ("pbspro", "34.server", ("34.server", None)),
        ("torque", "34.2", ("34.2", None)),  # a server whose name is a number
        ("slurm", "34", ("34", None)),
        ("local", "34", ("34", None)),
    ],
)
def test_each_system_parses_its_own_ids(dialect, job_id, parsed):
    assert DIALECTS[dialect].id_format.parse(job_id) == parsed


def test_commands_get_arguments_that_are_neither_quoted_nor_meant_for_the_library():
    made = request("slurm", """--comment="it's; b" -p q""", backend="slurm")
    assert made.arguments[-3:] == ("--comment=it's; b", "-p", "q")
    assert request("slurm", system="SLURM 24.11.5", gpus=2).arguments[-1] == "--gres=gpu:2"
    assert "a = b  c" in request("htcondor", "a=b  c").arguments


def test_ids_and_ranges():
    ids = ["7[10]", "7[9]", "7[2]", "8.server"]
    assert DIALECTS["lsf"].id_format.spans(ids) == {"7": [(2, 2), (9, 10)], "8.server": []}
    assert indices("1-3:1,7,10-14:2") == [1, 2, 3, 7, 10, 12, 14]


@pytest.mark.parametrize(
    ("dialect", "given", "keywords", "expected"),
    [
        ("pbspro", ["-l mem=32gb"], {"cores": 8, "gpus": 1}, "-l ncpus=8,ngpus=1,mem=32gb"),
        ("pbspro", ["-l jobfs=1gb,mem=9gb"], {"cores": 8, "nodes": 2}, "ncpus=16,jobfs"),
        ("pbspro", ["-W umask=022"], {"nodes": 2}, "-W tolerate_node_failures=all -W umask=022"),
        ("pbspro", ["-l place=excl"], {"nodes": 2}, "place=scatter:excl"),
        ("pbspro", ["-l select=model=a"], {"nodes": 2, "cores": 4}, "select=2:model=a:ncpus=4"),
        ("pbspro", ["-l select=1:ncpus=1+2"], {"cores": 4}, "select=1:ncpus=1+2:ncpus=4"),
        (
            "pbspro",
            ["-l select=1"],
            {"memory": "1GiB", "job_directives_skip": "mem="},
            "1:ncpus=1$",
        ),
        ("pbspro", [], {"account": "a", "project": "p"}, "-A a -P p"),
        ("lsf", ["-R select[a]", "-R b"], {}, "-R select[(a) && (b)] span[hosts=1]"),
        ("lsf", ["-R 'rusage[a=1||b=1]'"], {"gpus": 1}, "physical=1:a=1||ngpus_physical=1:b=1]"),
        ("lsf", ["-gpu mode=shared"], {"gpus": 2}, "-gpu num=2:mode=shared"),
        ("lsf", ["-R '1*{a} + 2*{span[ptile=1]}'"], {}, "-n 1 -R 1*{a} + 2*{span[ptile=1]}$"),
        ("slurm", ["--gres=gpu:1,tmp:1", "--gres=gpu:2"], {}, "--gres=tmp:1,gpu:2"),
        ("htcondor", [], {"memory": "4GiB"}, "request_memory = 4096MB"),
        ("htcondor", [], {"walltime": "2h"}, "MY.MaxRuntime = 7200"),
    ],
)
def test_keywords_and_options_are_joined_in_the_users_style(dialect, given, keywords, expected):
    made = request(dialect, *given, backend="commands", **keywords)
    assert expected in " ".join(made.arguments) + "$"


def test_a_keyword_that_has_no_place_in_lsfs_braces_is_refused():
    with pytest.raises(ValueError, match=r"ngpus_physical=1.*inside the braces"):
        request("lsf", "-R '{a} || {b}'", gpus=1)


def test_pbs_takes_the_first_of_two_requests_as_in_a_script_and_names_the_other():
    made = request("pbspro", "-l walltime=60", "-l walltime=90", "-l walltime=60")
    assert (made.walltime, made.native.count("walltime")) == (60, 1)
    [warning] = made.warnings
    assert warning.startswith("-l walltime=90 has no effect")


@pytest.mark.parametrize(("dialect", "flag"), [("gridengine", "-q"), ("pbspro", "-l host=")])
def test_a_later_source_of_options_replaces_an_earlier_one(dialect, flag):
    first, second, third = (f"{flag} {it}".replace("= ", "=") for it in ("one", "two", "three"))
    job = options.parse({"job_extra_directives": first})[1].changed({"nativeSpecification": third})
    speaker = DIALECTS[dialect](Site("drmaa", dialect))
    made = speaker.translate(resolve(job, {"nativeSpecification": second}).request)
    assert [it in made.native for it in ("one", "two", "three")] == [False, False, True]


@pytest.mark.parametrize(
    ("given", "seconds"),
    [('+JobFlavour = "espresso"', 1200), ("+MaxRuntime = 600", 600), ("+MaxRuntime = X", 7200)],
)
def test_the_time_limit_at_cern_is_that_of_its_own_attributes(given, seconds):
    assert request("htcondor", given, walltime="2h").walltime == seconds


def test_a_refusal_of_eos_paths_says_what_to_move():
    error = DIALECTS["htcondor"].refusal("ERROR: Standard batch schedds cannot use /eos paths")
    assert "log_directory=" in str(error)


@pytest.mark.parametrize(
    ("words", "passes"),
    [
        ("The server is busy. Please wait ...", True),
        ("The system is busy, please wait and try again\n", True),
        ("Please wait ...\nNo such queue.", False),
    ],
)
def test_please_wait_is_no_final_refusal_unless_one_follows(words, passes):
    assert {it.refusal(words).retryable for it in DIALECTS.values()} == {passes}


@pytest.mark.parametrize(
    ("dialect", "command", "is_refused"),
    [
        ("slurm", "ssh -W a login /usr/bin/sbatch --nice=7", False),
        ("slurm", "sbatch -M other", True),
        ("slurm", "ssh login sbatch --arr=1-9", True),
        ("pbspro", "qsub -W block=true", True),
        ("htcondor", "condor_submit -spool", True),
    ],
)
def test_a_submit_command_may_not_hide_its_jobs(dialect, command, is_refused):
    speaker = DIALECTS[dialect](Site("", dialect))
    with (
        pytest.raises(ValueError, match=r"cannot (be used|have -spool)")
        if is_refused
        else contextlib.nullcontext()
    ):
        speaker.check_submit_command(command.split())


def test_please_wait_holds_if_slurm_adds_only_its_vague_refusal():
    words = (
        "Too fast. Please wait.\nsbatch: error: Batch job submission failed: Unspecified error\n"
    )
    assert DIALECTS["slurm"].refusal(words).retryable


@pytest.mark.parametrize(
    ("given", "cpus"),
    [
        ("--ntasks=4 --cpus-per-task=1", 4),
        ("--ntasks-per-node=2 -c 2", 4),
        ("-n 4", 16),
        ("--cpus-per-gpu=2", 2),
    ],
)
def test_memory_per_cpu_counts_all_tasks_and_other_cpus_than_cores_are_named(given, cpus):
    made = request("slurm", given, "--mem-per-cpu=1G", cores=4, gpus=1)
    assert made.memory == cpus * GIB
    assert [f"books {cpus} CPUs" in text for text in made.warnings] == [True] * (cpus != 4)


@pytest.mark.parametrize(
    ("dialect", "given"),
    [("slurm", "--test-only"), *(("gridengine", it) for it in ("-verify", "-sync yes", "-@ file"))],
)
def test_options_that_would_submit_no_job_or_an_unknown_one_are_refused(dialect, given):
    with pytest.raises(ValueError, match="cannot be used for workers"):
        request(dialect, given)
