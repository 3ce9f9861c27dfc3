"""A private Slurm cluster, with its own munge daemon. Only ``wide.q`` has several nodes."""

import contextlib
import itertools
import os
import signal

import psutil

from .base import SLOTS, Cell, free_ports, wait_until


class Slurm(Cell):
    programs = ("slurmctld", "slurmd", "munged", "sbatch")
    nodes = ("node", "node2", "node3")
    #: The keywords of a job that has them all.
    wide = {"nodes": 3, "queue": "wide.q"}

    def __init__(self, job_submit="", **settings):
        """``job_submit`` is the text of a Lua plug-in."""
        super().__init__()
        self.job_submit = job_submit
        self.settings = {"MaxJobCount": 50000, "MaxArraySize": 1001, "KillWait": 5, **settings}
        if job_submit:
            self.settings["JobSubmitPlugins"] = "lua"

    def start(self):
        root = self.root
        self.env = {"SLURM_CONF": str(root / "slurm.conf")}
        (root / "key").touch(0o600)
        (root / "key").write_bytes(os.urandom(128))
        self.spawn(
            "munge",
            "munged",
            "--foreground",
            "--force",
            *(f"--{kind}-file={root / kind}" for kind in ("key", "pid", "seed")),
            f"--socket={root}/munge",
        )
        wait_until((root / "munge").exists)

        controller_port, *node_ports = free_ports(1 + len(self.nodes))
        nodes = "\n".join(
            f"NodeName={name} NodeHostname={self.host.split('.')[0]} NodeAddr=127.0.0.1 "
            f"Port={port} CPUs={SLOTS} RealMemory=64000 Gres=gpu:4"
            for name, port in zip(self.nodes, node_ports, strict=True)
        )
        settings = "\n".join(f"{key}={value}" for key, value in self.settings.items())
        (root / "slurm.conf").write_text(f"""
            ClusterName=private
            SlurmctldHost={self.host.split(".")[0]}(127.0.0.1)
            SlurmctldPort={controller_port}
            SlurmUser={self.user}
            SlurmdUser={self.user}
            AuthInfo=socket={root}/munge
            StateSaveLocation={root}/state
            SlurmdSpoolDir={root}/spool-%n
            SlurmctldPidFile={root}/controller.pid
            SlurmdPidFile={root}/%n.pid
            ProctrackType=proctrack/linuxproc
            TaskPlugin=task/none
            MpiDefault=none
            MailProg=/bin/true
            SelectType=select/cons_tres
            SelectTypeParameters=CR_Core_Memory
            DefMemPerCPU=1000
            SlurmdParameters=config_overrides
            SchedulerParameters=batch_sched_delay=0,sched_interval=1,bf_interval=2
            {settings}
            ReturnToService=2
            GresTypes=gpu
            {nodes}
            PartitionName=all.q Nodes=node Default=YES
            PartitionName=other.q Nodes=node
            PartitionName=wide.q Nodes=ALL
            PreemptType=preempt/partition_prio
            PreemptMode=CANCEL
            PartitionName=urgent.q Nodes=node PriorityTier=2
            PartitionName=spare.q Nodes=node PriorityTier=3
        """)
        (root / "job_submit.lua").write_text(self.job_submit)
        # Slurm hands out any device file as a GPU.
        (root / "gres.conf").write_text("Name=gpu File=/dev/null,/dev/zero,/dev/full,/dev/random\n")
        (root / "cgroup.conf").write_text("CgroupPlugin=disabled\n" if self._is_new() else "")
        self.start_controller()
        for name in self.nodes:
            self.spawn(name, "slurmd", "-D", "-N", name)
        idle = ("sinfo", "-hN", "-pwide.q", "-o%T")
        wait_until(lambda: set(self.run(*idle, check=False).split()) == {"idle"})

    @contextlib.contextmanager
    def node_down(self, name, processes):
        """Cut a node's power and let Slurm notice. ``processes`` are those of a step there."""
        spool = f"{self.root}/spool-{name}/"
        for shell in [proc for proc in psutil.process_iter(["cmdline"]) if spool in str(proc.info)]:
            processes = [shell.parent(), shell, *shell.children(recursive=True), *processes]
        self.kill(name)
        # None may see another die: srun, or its child, would kill the step on the other nodes.
        # Children go first, since Linux wakes a stopped process that is orphaned.
        for number, process in itertools.product((signal.SIGSTOP, signal.SIGKILL), processes[::-1]):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        for state in ("DRAIN", "DOWN"):  # 24.11 would at once give jobs to one that is only down
            self.run("scontrol", "update", f"NodeName={name}", f"State={state}", "Reason=test")
        try:
            yield
        finally:
            self.spawn(name, "slurmd", "-D", "-N", name)
            self.run("scontrol", "update", f"NodeName={name}", "State=RESUME", check=False)
            wait_until(lambda: self.run("sinfo", "-h", f"-n{name}", "-o%T").strip().isalpha())

    def allocate(self, script, seconds):
        """A job of four cores and 8 GiB on each node."""
        request = f"-pwide.q -N3 -c4 --mem=8G --gres=gpu:2 --no-kill -t0:{seconds} -o/dev/null"
        return self.run("sbatch", "--parsable", *request.split(), script).strip()

    def _is_new(self):
        return int(self.run("slurmd", "-V").split()[1].split(".")[0]) >= 24

    def start_controller(self):
        self.spawn("controller", "slurmctld", "-D")
        wait_until(lambda: "UP" in self.run("scontrol", "ping", check=False))

    @contextlib.contextmanager
    def partition(self, name="all.q", **settings):
        """Other settings of a partition, for a while."""
        usual = {"State": "UP", "GraceTime": 0}
        update = ("scontrol", "update", f"PartitionName={name}")
        self.run(*update, *(f"{key}={value}" for key, value in settings.items()))
        try:
            yield
        finally:
            self.run(*update, *(f"{key}={usual.get(key, 'INFINITE')}" for key in settings))

    @contextlib.contextmanager
    def full(self):
        """Jobs are accepted, and none starts."""
        with self.partition(State="DOWN"), self.partition("other.q", State="DOWN"):
            yield

    def closed(self):
        """Submissions are refused."""
        return self.partition(State="DRAIN")

    def time_limit(self, minutes):
        """Set the time limit of jobs that ask for none."""
        return self.partition(DefaultTime=minutes)

    def longest_time(self, minutes):
        return self.partition(MaxTime=minutes)

    def preempt(self):
        """Take the node's GPUs for an urgent job, so that a job that has one must go."""
        urgent = ("-purgent.q", "--gres=gpu:4", "-o/dev/null", "--wrap=true")
        self.run("sbatch", *urgent)

    @contextlib.contextmanager
    def suspended(self, job_id):
        self.run("scontrol", "suspend", job_id, check=False)
        try:
            yield
        finally:
            self.run("scontrol", "resume", job_id, check=False)

    def queue(self):
        rows = (line.split() for line in self.run("squeue", "-hr", "-o", "%i %t %r").splitlines())
        return {
            id: "running" if code != "PD" else "held" if "Held" in why else "queued"
            for id, code, why, *_ in rows
        }

    def cancel(self, *ids):
        self.run("scancel", *ids, check=False)

    def describe(self, job_id):
        return self.run("scontrol", "show", "job", job_id)
