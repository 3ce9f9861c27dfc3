"""A personal HTCondor pool on loopback."""

import contextlib

from .base import SLOTS, Cell, free_ports, wait_until


class HTCondor(Cell):
    programs = ("condor_master", "condor_submit")

    def start(self):
        root = self.root
        self.env = {"CONDOR_CONFIG": str(root / "config")}
        for directory in ("log", "spool", "execute", "lock"):
            (root / directory).mkdir()
        (root / "config").write_text(f"""
            RELEASE_DIR = /usr
            LIBEXEC = /usr/libexec/condor
            LOCAL_DIR = {root}
            LOCK = {root}/lock
            RUN = {root}/lock
            DAEMON_LIST = MASTER COLLECTOR NEGOTIATOR SCHEDD STARTD
            CONDOR_HOST = 127.0.0.1
            COLLECTOR_HOST = 127.0.0.1:{free_ports(1)[0]}
            NETWORK_INTERFACE = 127.0.0.1
            BIND_ALL_INTERFACES = false
            USE_SHARED_PORT = false
            SEC_DEFAULT_AUTHENTICATION_METHODS = FS
            ALLOW_READ = *
            ALLOW_WRITE = *
            ALLOW_DAEMON = *
            ALLOW_NEGOTIATOR = *
            ALLOW_ADMINISTRATOR = *
            NEGOTIATOR_INTERVAL = 1
            NEGOTIATOR_MIN_INTERVAL = 1
            NEGOTIATOR_CYCLE_DELAY = 1
            SCHEDD_MIN_INTERVAL = 1
            UPDATE_INTERVAL = 2
            BASE_CGROUP =
            MAIL = /bin/true
            SENDMAIL = /bin/true
            RUNBENCHMARKS = false
            NUM_CPUS = {SLOTS}
            MEMORY = 64000
            use feature : PartitionableSlot
        """)
        self.spawn("master", "condor_master", "-f")
        wait_until(lambda: "slot1" in self.run("condor_status", check=False))
        wait_until(lambda: self.run("condor_q", check=False))

    def full(self):
        """Make the pool accept jobs and start none."""
        return self.configured(MAX_JOBS_RUNNING="0")

    @contextlib.contextmanager
    def configured(self, **settings):
        """Other settings of the schedd, for a while."""
        config = self.root / "config"
        before = config.read_text()
        try:
            self._reconfigure(
                config, before + "".join(f"\n{k} = {v}\n" for k, v in settings.items())
            )
            wait_until(lambda: all(self._setting(name) == settings[name] for name in settings))
            yield
        finally:
            self._reconfigure(config, before)

    def _reconfigure(self, config, text):
        config.write_text(text)
        self.run("condor_reconfig", "-schedd")

    def _setting(self, name):
        return self.run("condor_config_val", "-schedd", name, check=False).strip()

    def queue(self):
        rows = (line.split() for line in self.run("condor_q", "-af:j", "JobStatus").splitlines())
        return {id: {"1": "queued", "5": "held"}.get(code, "running") for id, code in rows}

    def cancel(self, *ids):
        self.run("condor_rm", *ids, check=False)

    def describe(self, job_id):
        return self.run("condor_q", "-long", job_id)
