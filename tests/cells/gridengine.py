"""A private Grid Engine cell, from Debian's packages."""

import contextlib
import os
import re
from pathlib import Path
from xml.etree import ElementTree

from . import network
from .base import SLOTS, Cell, free_ports, wait_until

#: The commands on the PATH are wrappers around these, and take ten times as long.
PROGRAMS = Path("/usr/lib/gridengine")
SHARE = Path("/usr/share/gridengine")


def edited(text, **settings):
    """Grid Engine's "key value" text, with some values changed."""
    text = text.replace("\\\n", "")
    for key, value in settings.items():
        text, found = re.subn(rf"(?m)^{key}\s.*$", f"{key} {value}", text)
        assert found, key
    return text


class GridEngine(Cell):
    programs = (PROGRAMS / "sge_qmaster", PROGRAMS / "sge_execd", "qstat")

    def start(self):
        self.path = f"{PROGRAMS}:{self.path}"
        master_port, exec_port = free_ports(2)
        self.env = {
            "SGE_ROOT": str(self.root),
            "SGE_CELL": "default",
            "SGE_QMASTER_PORT": str(master_port),
            "SGE_EXECD_PORT": str(exec_port),
        }
        self._lay_out()
        self.start_controller()
        self.run("qconf", "-as", self.host)
        self.change(
            "-ssconf",
            "-Msconf",
            schedule_interval="0:0:1",
            flush_submit_sec=1,
            flush_finish_sec=1,
            job_load_adjustments="NONE",
        )
        self.run("qconf", "-au", self.user, "everyone")
        self.add_environment("smp", "$pe_slots")
        self.add_environment("mpi", "$round_robin")
        self.add_queue("all.q", pe_list="smp mpi")
        self.spawn("node", "env", "SGE_ND=1", PROGRAMS / "sge_execd")
        wait_until(lambda: re.search(r"all\.q@.* lx-\S+ *\n", self.run("qstat", "-f")))

    def _lay_out(self):
        arch = self.run(SHARE / "util/arch").strip()
        for directory in ("bin", "lib", "utilbin"):
            (self.root / directory).mkdir()
            (self.root / directory / arch).symlink_to(PROGRAMS)
        (self.root / "util").symlink_to(SHARE / "util")
        for directory in ("default/common", "db", "qmaster/job_scripts", "execd", "scratch"):
            (self.root / directory).mkdir(parents=True)

        common = self.root / "default/common"
        (common / "act_qmaster").write_text(f"{self.host}\n")
        (common / "host_aliases").write_text(f"{self.host} localhost\n")
        (common / "bootstrap").write_text(
            edited(
                (SHARE / "default-bootstrap").read_text(),
                admin_user="none" if os.getuid() == 0 else self.user,
                spooling_params=self.root / "db",
                binary_path=self.root / "bin",
                qmaster_spool_dir=self.root / "qmaster",
            )
        )
        # As root, Grid Engine kills a job by its extra group id, so cells may not share any.
        first_group = 100_000 + int(self.env["SGE_QMASTER_PORT"]) * 200
        configuration = edited(
            (SHARE / "default-configuration").read_text(),
            execd_spool_dir=self.root / "execd",
            mailer="/bin/true",
            # After a freeze the master drops reports that it reads out of order, and lists their
            # ended jobs until the next full report. That comes every 40 s by default.
            load_report_time="0:0:5",
            min_uid=0,
            min_gid=0,
            gid_range=f"{first_group}-{first_group + 199}",
            execd_params="INHERIT_ENV=false",
        )
        self.run(PROGRAMS / "spoolinit", "berkeleydb", "libspoolb", self.root / "db", "init")
        for kind, source in {
            "configuration": self._file("configuration", configuration),
            "complexes": SHARE / "util/resources/centry",
            "usersets": SHARE / "util/resources/usersets",
            "managers": self.user,
        }.items():
            self.run(PROGRAMS / "spooldefaults", kind, source)

    def start_controller(self):
        self.spawn("controller", "env", "SGE_ND=1", PROGRAMS / "sge_qmaster")
        wait_until(lambda: self.run("qconf", "-sm", check=False))

    def _file(self, name, text):
        path = self.root / name
        path.write_text(text)
        return path

    def change(self, show, modify, **settings):
        text = edited(self.run("qconf", *show.split()), **settings)
        self.run("qconf", modify, self._file("global", text))

    @contextlib.contextmanager
    def configured(self, **settings):
        """Other global settings, for a while."""
        before = self.run("qconf", "-sconf")
        self.change("-sconf", "-Mconf", **settings)
        try:
            yield
        finally:
            self.run("qconf", "-Mconf", self._file("global", before))

    def add_environment(self, name, allocation_rule, control_slaves="FALSE"):
        text = (
            f"pe_name {name}\nslots 9999\nuser_lists NONE\nxuser_lists NONE\n"
            f"start_proc_args NONE\nstop_proc_args NONE\nallocation_rule {allocation_rule}\n"
            f"control_slaves {control_slaves}\njob_is_first_task TRUE\nurgency_slots min\n"
            "accounting_summary FALSE\nqsort_args NONE\n"
        )
        self.run("qconf", "-Ap", self._file("environment", text))

    def add_project(self, name):
        text = f"name {name}\noticket 0\nfshare 0\nacl NONE\nxacl NONE\n"
        self.run("qconf", "-Aprj", self._file("project", text))

    def add_queue(self, name, **settings):
        text = edited(
            self.run("qconf", "-sq"),
            qname=name,
            hostlist=self.host,
            slots=SLOTS,
            load_thresholds="NONE",
            tmpdir=self.root / "scratch",
            **{"pe_list": "NONE", **settings},
        )
        self.run("qconf", "-Aq", self._file("queue", text))

    @contextlib.contextmanager
    def full(self):
        """Jobs are accepted, and none starts."""
        self.run("qmod", "-d", "all.q")
        try:
            yield
        finally:
            self.run("qmod", "-e", "all.q")

    def closed(self):
        """Submissions are refused."""
        return self.queue_with(xuser_lists="everyone")

    def time_limit(self, minutes):
        """Set the time limit of jobs that ask for none."""
        return self.queue_with(h_rt=int(minutes * 60))

    longest_time = time_limit

    @contextlib.contextmanager
    def queue_with(self, **settings):
        before = dict(re.findall(r"(?m)^(\w+) +(.*)", self.run("qconf", "-sq", "all.q")))
        for key, value in settings.items():
            self.run("qconf", "-rattr", "queue", key, str(value), "all.q")
        try:
            yield
        finally:
            for key in settings:
                self.run("qconf", "-rattr", "queue", key, before[key], "all.q")

    @contextlib.contextmanager
    def suspended(self, job_id):
        self.run("qmod", "-sj", job_id, check=False)
        try:
            yield
        finally:
            self.run("qmod", "-usj", job_id, check=False)

    def queue(self):
        jobs = {}
        for job in ElementTree.fromstring(self.run("qstat", "-xml", "-g", "d")).iter("job_list"):
            code = job.findtext("state")
            state = "held" if set(code) & set("hE") else "queued" if "q" in code else "running"
            jobs[".".join(filter(None, map(job.findtext, ["JB_job_number", "tasks"])))] = state
        return jobs

    def cancel(self, *ids):
        self.run("qdel", *ids, check=False)

    def describe(self, job_id):
        return self.run("qstat", "-j", job_id.split(".")[0])


class TwoHostGridEngine(GridEngine):
    wide = {"nodes": 2}

    def start(self):
        super().start()
        self.nodes = self.host, network.SECOND_HOST
        for slots in (1, 2, 4):
            self.add_environment(f"each{slots}", slots, control_slaves="TRUE")
            self.run("qconf", "-aattr", "queue", "pe_list", f"each{slots}", "all.q")
        self.run("qconf", "-ah", network.SECOND_HOST)
        self.run("qconf", "-as", network.SECOND_HOST)
        self.run("qconf", "-aattr", "queue", "hostlist", network.SECOND_HOST, "all.q")
        # The hosts share their processes' table and their disk.
        first_group = 50_000 + os.getpid() % 200 * 200
        own = self._file(network.SECOND_HOST, f"gid_range {first_group}-{first_group + 199}\n")
        self.run("qconf", "-Aconf", own)
        (self.root / "scratch2").mkdir()
        self.run("qconf", "-mattr", "queue", "tmpdir", self.root / "scratch2", "all.q@second")
        enter = network.add_second_host(self)
        self.spawn("second node", *enter, "env", "SGE_ND=1", PROGRAMS / "sge_execd")
        wait_until(lambda: len(re.findall(r"all\.q@.* lx-\S+ *\n", self.run("qstat", "-f"))) == 2)

    def allocate(self, script, seconds):
        request = f"-pe each4 8 -l h_rt={seconds},mem_free=8G -o /dev/null -j y -S /bin/bash"
        # The script runs where its scheduler's address is, and not on the host with less load.
        request += f" -masterq all.q@{self.host}"
        return self.run("qsub", "-terse", "-V", *request.split(), script).strip()
