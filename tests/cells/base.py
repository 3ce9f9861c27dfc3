"""What every private batch system has in common."""

import contextlib
import getpass
import os
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

SLOTS = 32


def wait_until(condition, seconds=60):
    """Return the first true value of ``condition()``, or fail at the deadline."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"still false after {seconds} s: {condition}")
        time.sleep(0.1)
    return value


def free_ports(count):
    """Ports below the ephemeral range, which no outgoing connection can take meanwhile."""
    ports = []
    port = 10000 + os.getpid() % 500 * 40
    while len(ports) < count:
        port += 1
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("", port))
            ports.append(port)
    return ports


class Cell:
    """A real batch system in a temporary directory, run by the current user.

    Subclasses give ``start()``, ``queue()`` (job id to "queued", "held" or "running"),
    ``cancel(id)`` and ``describe(id)``. All of them ask the batch system's own commands.
    """

    programs = ()

    def __init__(self):
        self.user = getpass.getuser()
        self.host = socket.gethostname()
        self.env = {}
        #: As it is now, before a test puts scripts in front of the commands.
        self.path = os.environ["PATH"] + ":/usr/sbin"
        self.daemons = {}

    @classmethod
    def missing(cls):
        path = os.environ["PATH"] + ":/usr/sbin"
        return [name for name in cls.programs if not shutil.which(name, path=path)]

    def __enter__(self):
        self.root = Path(tempfile.mkdtemp(prefix="cell-"))
        self.root.chmod(0o755)
        try:
            self.start()
        except BaseException:
            for log in self.root.glob("*.log"):
                print(f"--- {log.name}\n{log.read_text()[-2000:]}")
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for name in reversed(list(self.daemons)):
            self.kill(name)
        shutil.rmtree(self.root, ignore_errors=True)

    @property
    def environ(self):
        return {**os.environ, "PATH": self.path, **self.env}

    def run(self, *command, check=True):
        done = subprocess.run(command, env=self.environ, capture_output=True, text=True, timeout=60)
        if check and done.returncode:
            raise RuntimeError(f"{command}: {done.stdout}{done.stderr}")
        return done.stdout

    def spawn(self, name, *command):
        with open(self.root / f"{name}.log", "a") as log:
            self.daemons[name] = psutil.Popen(
                command,
                env=self.environ,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def kill(self, name):
        daemon = self.daemons.pop(name)
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in [daemon, *daemon.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        daemon.wait()

    @contextlib.contextmanager
    def frozen(self):
        """Freeze the controller, so that it accepts connections but answers none."""
        self.daemons["controller"].suspend()
        try:
            yield
        finally:
            self.daemons["controller"].resume()
