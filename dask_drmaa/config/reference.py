"""The parameter lists that ``help()`` shows for several public names, in numpydoc's form.

A keyword that is added in ``options`` needs an entry here, which a test checks. The manual's
reference is generated from these lists.
"""

import inspect
from collections.abc import Callable
from typing import TypeVar

_Documented = TypeVar("_Documented")


def with_parameters(*lists: str) -> Callable[[_Documented], _Documented]:
    """Return a decorator that ends a docstring with a Parameters section of these lists."""

    def decorate(documented: _Documented) -> _Documented:
        summary = inspect.cleandoc(documented.__doc__ or "")
        entries = "\n".join(map(inspect.cleandoc, lists))
        documented.__doc__ = f"{summary}\n\nParameters\n----------\n{entries}\n"
        return documented

    return decorate


JOB = """
nodes : int, default 1
    Nodes of each job.
cores : int, default 1
    Cores on each node.
processes : int, default 1
    Workers on each node. Each worker gets ``cores // processes`` threads.
memory : str or int, optional
    Memory on each node, such as ``"8GiB"``, or a number of bytes. The node's workers share it.
walltime : str or timedelta, optional
    Time limit of each job, such as ``"2h"`` or ``"01:30:00"``. Jobs are replaced before it.
gpus : int, default 0
    GPUs on each node, divided among its workers through ``CUDA_VISIBLE_DEVICES``.
queue : str, optional
    Queue or partition to submit to.
account : str, optional
    Account to charge.
project : str, optional
    Grid Engine's project, and PBS Pro's beside an ``account``. Otherwise it is the account, and
    an ``account`` that differs is an error.
job_name : str, default "dask-<cluster>"
    Name of the jobs in the queue.
resource_spec : str, optional
    Short for the native option ``-l ...``.
job_cpu : int, default ``cores``
    Cores to request on each node, if that differs from what the workers use.
job_mem : str or int, default ``memory``
    Memory to request on each node, if that differs from what the workers use.
job_extra_directives : list of str, optional
    Options in the batch system's own words, such as ``["--qos=high"]``. Each replaces the
    generated option that asks for the same thing.
job_directives_skip : list of str, optional
    Leave out each generated option that contains one of these texts.
job_arrays : bool, default True
    Whether to submit several jobs as one array. With False, each job is submitted by itself.
parallel_environment : str, optional
    Grid Engine's parallel environment for several cores. By default it is found with ``qconf``.
memory_resource : str, optional
    Grid Engine's resource for memory. By default it is found with ``qconf``.
gpu_resource : str, optional
    Grid Engine's resource for GPUs. By default it is found with ``qconf``.
env : dict, optional
    Environment variables of the jobs.
login_shell : bool, default False
    Run the job script in a bash login shell, so that your profile defines ``module`` and ``conda``.
job_script_prologue : list of str, optional
    Lines of bash to run before the workers. A line that fails ends the job.
job_script_epilogue : list of str, optional
    Lines of bash to run after the workers, unless the job is signalled or killed.
python : str or list of str, default ``sys.executable``
    The Python on the nodes, or a command that starts it, such as
    ``"apptainer exec image.sif python"``.
script : str or path-like, optional
    A script of yours to run instead of the workers. Its first argument is the scheduler's address.
worker_extra_args : list of str, optional
    Arguments of ``dask worker``, except those for names, process counts and TLS.
resources : dict, optional
    Dask resources of each worker, such as ``{"GPU": 1}``.
interface : str, optional
    Network interface of the workers, such as ``"ib0"``.
local_directory : str, default "$TMPDIR"
    Where a job makes its scratch directory. ``$NAME`` and ``~`` expand on the node.
nanny : bool, default True
    Whether a nanny restarts a worker that dies.
death_timeout : str or float, default "60s"
    How long a worker tries to reach the scheduler.
start_timeout : str or float, default "300s"
    How long a running job may be without a worker. Time in the queue does not count.
retry_timeout : str or float, default "30m"
    How long to keep resubmitting when jobs of a kind that has worked begin to fail.
max_idle : str or float, optional
    End the jobs after this long without a task, and resubmit them for the next task. By default,
    idle jobs run until their walltime and are not renewed. ``math.inf`` renews them for ever.
task_timeout : str or float, optional
    End a task that runs for longer, with ``TaskTimeoutError``. An annotation of that name wins.
task_duration : str or float, optional
    Start a task only in a job that has this much time left. By default that is the time which
    tasks of the same name have taken. An annotation of that name wins.
max_memory : str or int, optional
    The most memory for a large job, which is submitted for a task that has run out of memory or
    asks for more with ``resources={"memory": n}``. By default no such job is submitted.
"""

CLUSTER = """
n_workers : int, default 0
    Number of workers to begin with.
name : str, default random
    Name of the cluster. It is part of the job name and of the log directory.
backend : str, default "auto"
    How to reach the batch system: "drmaa", "slurm", "htcondor", "pbs", "lsf", or the name of a
    plug-in. "allocation" uses the job that this process runs in, and "local" this machine.
dialect : str, optional
    Whose options libdrmaa takes, if it is not recognised: "gridengine", "slurm", "lsf", "pbspro"
    or "torque".
template : dict, optional
    DRMAA job template attributes, such as ``{"jobName": "survey"}``.
log_directory : str or path-like, default "dask-logs"
    Where each cluster makes a directory for its logs. The nodes must be able to write there.
store_directory : str or path-like, optional
    Where the cluster makes a directory for its store, which keeps results when their jobs end. The
    nodes must share it. By default the store is beside the logs, and is off on HTCondor.
max_store : str or int, default "10GiB"
    Largest size of the store. 0 turns it off.
security : bool or distributed.Security, default True
    True uses TLS with a new key. False lets anyone who can reach the scheduler run code.
share_with : str or list of str, optional
    Users, and groups written as "@group", who may read the dashboards and the logs. By default only
    you can. They cannot connect a client.
connection_file : str or path-like, optional
    A new file to write for ``dask_drmaa.connect``. It is deleted when the cluster closes. A path
    that exists is refused.
scheduler_options : dict, optional
    Keywords of ``distributed.Scheduler``, such as ``host``, ``port`` and ``contact_address``.
scheduler_port : int, optional
    Short for ``port`` in ``scheduler_options``.
dashboard_address : str, default "127.0.0.1:8787"
    Short for ``dashboard_address`` in ``scheduler_options``.
protocol : str, default "tls"
    Short for ``protocol`` in ``scheduler_options``. "tcp" also sets ``security=False``.
max_jobs : int, default 10000
    Refuse a request for more jobs than this.
max_core_hours : float, optional
    End the jobs when they have cost this much. Results are kept if they fit the store.
batch_timeout : str or float, default "60s"
    How long a call to the batch system may take before it counts as hung.
silence_logs : str, int or bool, default "warning"
    Lowest level of Dask's log lines to show. False shows all of them.
scheduler_job : dict or bool, optional
    Only for ``detached``: run the scheduler in a job with these keywords.
unused_timeout : str or float, default "1h"
    Only for ``detached``: end the cluster after this long with no handle, client or
    unfinished task. Published results are kept on disk.
asynchronous : bool, default False
    Whether the cluster is used with ``await``, on the running event loop.
loop : tornado.ioloop.IOLoop, optional
    The event loop to run on. By default a cluster that is not asynchronous starts its own.
"""

SCALE = """
n : int, optional
    Number of workers.
jobs : int, optional
    Number of jobs.
cores : int, optional
    Cores of all jobs together.
memory : str or int, optional
    Memory of all jobs together, such as ``"1TB"``.
"""

ADAPTIVE = """
minimum : int, default 0
    Fewest workers to keep.
maximum : int, default no limit
    Most workers to have.
idle_timeout : str or float, optional
    How long an idle job is kept. By default it is the wait that was seen in the queue, between
    20 s and 30 min.
target_duration : str or float, default "5s"
    The least amount of work for which a job is submitted.
interval : str or float, default "500ms"
    Time between two checks. A number is seconds.
wait_count : int, default 3
    Queued jobs are cancelled after this many checks without work.
"""

ADAPT = f"""
Adaptive : type, default ``dask_drmaa.Adaptive``
    The policy. The default pool also takes ``distributed.Adaptive`` or a subclass, with the
    keywords of that class.{ADAPTIVE}\
minimum_jobs, maximum_jobs : int, optional
    The bounds in jobs instead of workers.
minimum_cores, maximum_cores : int, optional
    The bounds in cores of all jobs together.
minimum_memory, maximum_memory : str or int, optional
    The bounds in memory of all jobs together.
"""
