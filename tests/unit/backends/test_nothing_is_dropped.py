"""On each backend, every native option and every keyword reaches the request, or is refused."""

import re
from typing import NamedTuple

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dask_drmaa.backends.gridengine.dialect import SiteConfig
from dask_drmaa.backends.registry import DIALECTS
from dask_drmaa.backends.requests import Site
from dask_drmaa.config import options
from dask_drmaa.config.job import resolve

#: No value is part of another, or of a native option below.
KEYWORDS = {"cores": 13, "memory": "7777MiB", "walltime": "11h", "gpus": 3, "queue": "long",
            "account": "physics", "project": "optics"}  # fmt: skip


class Line(NamedTuple):
    text: str
    #: Patterns that the request must match.
    shows: tuple[str, ...]
    #: The keywords that ask for the very same thing, and so are replaced.
    replaces: str = ""


def line(text, *shows, replaces=""):
    return Line(text, shows or (re.escape(text),), replaces)


class Backend(NamedTuple):
    site: Site
    #: For each keyword, a pattern that only its request matches.
    keywords: dict[str, str]
    #: A request has at most one line from each of these lists.
    choices: list[list[Line]]


PBS_LINES = [
    [line("-W group_list=abc")],
    [line("-Wumask=022", "-W umask=022")],
    [line("-W depend=afterok:1,afterany:2")],
    [line("-m abe -M me@example.org", "-m abe", "-M me@example.org")],
    [line("#PBS -l storage=a+b  # it's needed", r"storage=a\+b(?!.*needed)")],
    [line("-qshort", "-q short", replaces="queue")],
    [line("-lwalltime=1:00:00", "walltime=1:00:00", replaces="walltime")],
]
LSF = Backend(
    Site("lsf", "lsf"),
    {"cores": "-n 13", "memory": "mem=7777MB", "walltime": "-W 11:00", "queue": "-q long",
     "gpus": "(ngpus_physical|num)=3", "account": "-P physics", "project": "-P optics"},
    [
        [line("-R select[ssd]", r"select\[[^]]*ssd")],
        [line('-R "select[a || b]"', r"select\[(a \|\| b\]|[^]]*\(a \|\| b\))")],
        [line("-R a100", r"select\[[^]]*a100")],
        [line('-R"order[ut] same[model]"', r"order\[[^]]*ut", r"same\[model")],
        [line("-R order[r15m]", r"order\[[^]]*r15m")],
        [line("-R rusage[tmp=5:duration=2]", r"[\[,|]tmp=5:duration=2[],|]")],
        [line('-R "rusage[old=1||new=1]"', r"old=1.*\|\|.*new=1")],
        [
            line("-R rusage[mem=5]", "mem=5", replaces="memory"),
            line("-R rusage[swp=1:mem=5:decay=1]", "swp=1:mem=5:decay=1", replaces="memory"),
        ],
        [
            line("-gpu num=1:mode=shared", replaces="gpus"),
            line("-gpu -", replaces="gpus"),
            line("-gpu mode=shared", "mode=shared"),
        ],
        [line("-f 'a > b' -f 'c > d'", "a > b", "c > d")],
        [line("-W1:00", "-W 1:00", replaces="walltime"), line("-We 1:00")],
        [line("-n2", "-n 2", replaces="cores")],
        [line("-G group")],
    ],
)  # fmt: skip
BACKENDS = {
    "slurm": Backend(
        Site("slurm", "slurm"),
        {"cores": "task=13", "memory": "--mem=7777", "walltime": "--time=11:00:00",
         "gpus": r"gpu:(a100:)?3", "queue": "=long", "account": "=physics", "project": "=optics"},
        [
            [line("--mail-type=END")],
            [line("--mail-type FAIL", "--mail-type=FAIL")],
            [line("--spank=a --spank=b")],
            [line("--comment=-x"), line("--comment '#1'  # why", "--comment=#1(?!.*why)")],
            [line("-vv"), line("##SBATCH --qos=old", "^(?!.*qos)")],
            [line("--gres=tmp:10", "tmp:10")],
            [
                line("--gres=gpu:a100", "gpu:a100"),
                line("--gres=gpu:k80:1,gpu:p4:1", "gpu:k80:1,gpu:p4:1", replaces="gpus"),
                line("--gpus=2 --gpus-per-task=2", replaces="gpus"),
            ],
            [line("--mem-per-c=1G", replaces="memory"), line("--mem-bind=local")],
            [line("-c2", "-c 2", replaces="cores"), line("--ntasks-per-core=1")],
            [line("-t 5", replaces="walltime"), line("--time-min=5")],
            [line("#SBATCH --part=short", "--part=short", replaces="queue")],
        ],
    ),
    "gridengine": Backend(
        Site("drmaa", "gridengine",
             config=SiteConfig(("smp",), resources={"mem_free": "JOB", "gpu": "JOB"})),
        # A hard request is one that no -soft stands before.
        {"cores": "-pe smp 13", "memory": "(?<!-soft -l )mem_free=7777M",
         "walltime": "(?<!-soft -l )h_rt=11:00:00", "gpus": "gpu=3", "queue": "(?<!-soft )-q long",
         "account": "-A physics", "project": "-P optics"},
        [
            [line("-q a\n-q b", "-q a", "-q b", replaces="queue")],
            [line("-hold_jid 1")],
            [line("-hold_jid 2")],
            [line("-m b\n-m e", "-m b", "-m e")],
            [line("-soft -l h_rt=99 -q fast\n-soft", "-soft -l h_rt=99 -hard -soft -q fast")],
            [
                line("-l ssd=1 h_rt=600", "ssd=1,h_rt=600", replaces="walltime"),
                line("-l s_rt=9", "s_rt=9"),
            ],
            [line("-v A=1\n-v B=2", "A=1", "B=2")],
            [line("-pe big 2", replaces="cores")],
        ],
    ),
    "pbspro": Backend(
        Site("pbs", "pbspro"),
        {"cores": "(ncpus|ppn)=13", "memory": "mem=7777mb", "walltime": "walltime=11:00:00",
         "gpus": "ngpus=3", "queue": "-q long", "account": "-A physics", "project": "-[AP] optics"},
        [
            *PBS_LINES,
            [
                line("-l mem=32gb", "mem=32gb(?!.*select)", replaces="memory"),
                line("-l ncpus=2,ngpus=1", "ncpus=2", "ngpus=1", replaces="cores gpus"),
                line("-l ngpus=1", "ngpus=1(?!.*select)", replaces="gpus"),
                line("-l host=a", "host=a(?!.*select)"),
                line("-l nodes=1:fast", "nodes=1:fast"),
                line("-l nodes=1:ppn=2", "nodes=1:ppn=2", replaces="cores"),
                line("-l select=1:model=rome", "select=1:model=rome"),
                line("-lselect=mem=1gb:ncpus=2", "select=mem=1gb:ncpus=2", replaces="cores memory"),
            ],
            [line("-l place=excl", "place=excl")],
        ],
    ),
    "torque": Backend(
        Site("drmaa", "torque"),
        {"cores": "ppn=13", "memory": "mem=7777mb", "walltime": "walltime=11:00:00",
         "gpus": "gpus=3", "queue": "-q long", "account": "-A physics", "project": "-A optics"},
        [
            *PBS_LINES,
            [line("-l nodes=1:fast", "fast"), line("-l nodes=1:ppn=2", "ppn=2", replaces="cores")],
            [line("-l mem=1gb", "mem=1gb", replaces="memory"), line("-l vmem=1gb", "vmem=1gb")],
        ],
    ),
    "lsf": LSF,
    "lsf-drmaa": LSF._replace(site=Site("drmaa", "lsf")),
    "htcondor": Backend(
        Site("htcondor", "htcondor"),
        {"cores": "cpus = 13", "memory": "memory = 7777MB", "walltime": "duration = 39600",
         "gpus": "gpus = 3", "account": "group = physics", "project": "group = optics"},
        [
            [line("requirements = a\nrequirements = $(requirements) && b", "= a", "&& b")],
            [line("RequestCpus = 2", replaces="cores"), line("+RequestCpus = 2", replaces="cores")],
            [line("request_memory = 1GB", replaces="memory"), line("request_disk = 9GB")],
            [line('+AccountingGroup = "mine"', replaces="account project")],
            [line('+JobFlavour = "workday"'), line("+MaxRuntime = 60")],
            [line("# a remark\nstream_output = false", "^(?!.*output = true).*output = false")],
        ],
    ),
}  # fmt: skip
#: The systems that have an option for each of the two.
TAKE_ACCOUNT_AND_PROJECT = ("gridengine", "pbspro")


@pytest.mark.parametrize("name", BACKENDS)
@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.data())
def test_every_option_and_keyword_reaches_the_request(name, data):
    backend = BACKENDS[name]
    asked = data.draw(st.sets(st.sampled_from(list(KEYWORDS))))
    lines = [data.draw(st.none() | st.sampled_from(choice)) for choice in backend.choices]
    lines = data.draw(st.permutations([it for it in lines if it]))
    cut = data.draw(st.integers(0, len(lines)))
    keywords = {keyword: KEYWORDS[keyword] for keyword in asked}
    job = options.parse({**keywords, "job_extra_directives": [it.text for it in lines[:cut]]})[1]
    spec = resolve(job, {"nativeSpecification": "\n".join(it.text for it in lines[cut:])})
    dialect = DIALECTS[backend.site.dialect](backend.site)

    refused = asked - backend.keywords.keys()
    if {"account", "project"} <= asked and name not in TAKE_ACCOUNT_AND_PROJECT:
        refused.add("project")
    if refused:
        with pytest.raises(ValueError, match=f"Bad ({'|'.join(refused)})="):
            dialect.translate(spec.request)
        return

    request = " ".join(dialect.translate(spec.request).arguments)
    assert [shown for it in lines for shown in it.shows if not re.search(shown, request)] == []
    replaced = {keyword for it in lines for keyword in it.replaces.split()}
    assert {it for it in asked if re.search(backend.keywords[it], request)} == asked - replaced
