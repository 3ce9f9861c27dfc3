"""A private OpenPBS, from the installation that TEST_OPENPBS names.

It refuses loopback and listens on all addresses, so it runs in the tests' own network.
"""

import contextlib
import os
import re
import shutil
import signal
import tempfile
from pathlib import Path

from . import network
from .base import SLOTS, Cell, wait_until

INSTALLATION = Path(os.environ.get("TEST_OPENPBS", "TEST_OPENPBS"))
PROGRAMS = INSTALLATION / "bin"


class PBS(Cell):
    programs = (INSTALLATION / "sbin/pbs_server", "psql")

    def start(self):
        self.run("install", "-d", "-o", "postgres", "/run/postgresql")
        # It refuses a home below a directory that others can write to.
        self.home = Path(tempfile.mkdtemp(dir="/run"))
        self.home.chmod(0o755)
        self.path = f"{PROGRAMS}:{self.path}"
        self.env = {"PBS_CONF_FILE": str(self.root / "pbs.conf")}
        (self.root / "pbs.conf").write_text(
            f"PBS_SERVER={self.host}\nPBS_EXEC={INSTALLATION}\nPBS_HOME={self.home}\n"
            "PBS_START_SERVER=1\nPBS_START_SCHED=1\nPBS_START_COMM=1\nPBS_START_MOM=1\n"
        )
        self.run(INSTALLATION / "libexec/pbs_habitat")
        (self.home / "tmp").mkdir()  # other cells' jobs have the same ids
        with open(self.home / "mom_priv/config", "a") as config:
            config.write(f"$tmpdir {self.home}/tmp\n")
            config.write("$usecp *:/ /\n$min_check_poll 1\n$max_check_poll 2\n")
        for name in ("comm", "mom", "sched"):
            self.spawn(name, INSTALLATION / f"sbin/pbs_{name}", "-N")
        self.start_controller()
        self.manage(
            "set server acl_roots=root, scheduler_iteration=2",
            "create resource ngpus type=long, flag=nh",
            "set queue workq kill_delay=10",
            "create queue other queue_type=e, enabled=true, started=true",
            f"set node {self.host} resources_available.ncpus={SLOTS}",
            f"set node {self.host} resources_available.mem=64000mb, resources_available.ngpus=4",
        )
        wait_until(lambda: "state = free" in self.run("pbsnodes", "-a"))

    def start_controller(self):
        self.spawn("controller", INSTALLATION / "sbin/pbs_server", "-N")
        wait_until(lambda: self.run("qstat", "-B", check=False))

    def stop_controller(self):
        self.run("qterm", "-t", "quick")
        self.daemons.pop("controller").wait(60)

    def __exit__(self, *_):
        self.run(INSTALLATION / "sbin/pbs_dataservice", "stop", check=False)
        super().__exit__()
        shutil.rmtree(self.home, ignore_errors=True)

    def manage(self, *commands):
        for command in commands:
            self.run("qmgr", "-c", command)

    @contextlib.contextmanager
    def configured(self, what="server", usual=None, **settings):
        """Other settings for a while. Then they are unset, or get their ``usual`` value."""
        self.manage(*(f"set {what} {key}={value}" for key, value in settings.items()))
        try:
            yield
        finally:
            undo = "set {} {}={}" if usual else "unset {} {}"
            self.manage(*(undo.format(what, key, usual) for key in settings))

    def full(self):
        """Jobs are accepted, and none starts."""
        return self.configured("queue workq,other", usual=True, started=False)

    def closed(self):
        """Submissions are refused."""
        return self.configured("queue workq", usual=True, enabled=False)

    def time_limit(self, minutes):
        """Set the time limit of jobs that ask for none."""
        return self.configured("queue workq", **{"resources_default.walltime": int(minutes * 60)})

    def longest_time(self, minutes):
        return self.configured("queue workq", **{"resources_max.walltime": minutes * 60})

    @contextlib.contextmanager
    def suspended(self, job_id):
        self.run("qsig", "-s", "suspend", job_id, check=False)
        try:
            yield
        finally:
            self.run("qsig", "-s", "resume", job_id, check=False)

    def queue(self):
        """The subjobs of an array that is on hold are listed as queued."""
        rows = dict(re.findall(r"(?m)^(\d\S+) .* (\w) \S+ *$", self.run("qstat", "-tw")))
        held = {id.partition("[")[0] for id, code in rows.items() if code == "H"}
        return {
            id: "held" if id.partition("[")[0] in held else "queued" if code in "QWT" else "running"
            for id, code in rows.items()
            if code != "X" and "[]" not in id
        }

    def cancel(self, *ids):
        for job_id in ids:  # several arrays in one qdel can crash the server
            self.run("qdel", job_id, check=False)

    def describe(self, job_id):
        return self.run("qstat", "-fw", job_id)


class TwoHostPBS(PBS):
    wide = {"nodes": 2}

    def start(self):
        super().start()
        self.nodes = self.host, network.SECOND_HOST
        home = self.home / "second"
        (self.root / "second.conf").write_text(
            f"PBS_SERVER={self.host}\nPBS_EXEC={INSTALLATION}\nPBS_HOME={home}\nPBS_START_MOM=1\n"
        )
        enter = *network.add_second_host(self), "env", f"PBS_CONF_FILE={self.root}/second.conf"
        self.run(*enter, INSTALLATION / "libexec/pbs_habitat")
        shutil.copy(self.home / "mom_priv/config", home / "mom_priv")
        self.spawn("second node", *enter, INSTALLATION / "sbin/pbs_mom", "-N")
        config = self.home / "sched_priv/sched_config"
        config.write_text(config.read_text().replace('\nresources: "', '\nresources: "ngpus, '))
        self.daemons["sched"].send_signal(signal.SIGHUP)
        self.manage(
            f"create node second resources_available.ncpus={SLOTS}",
            "set node second resources_available.mem=64000mb, resources_available.ngpus=4",
        )
        wait_until(lambda: self.run("pbsnodes", "-a").count("state = free") == 2)

    def allocate(self, script, seconds):
        request = f"-lselect=2:ncpus=4:mem=8gb:ngpus=2,place=scatter,walltime={seconds}"
        return self.run("qsub", "-V", request, "-o/dev/null", "-e/dev/null", script).strip()
