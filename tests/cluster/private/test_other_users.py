"""What a second user of the same host can see. The tests act as Debian's own accounts."""

import grp
import os
import pwd
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
from cells import wait_until
from helpers import http_get, http_status

from dask_drmaa import DRMAACluster
from dask_drmaa.utils import peers

STRANGER, COLLEAGUE, HELP_DESK = "daemon", "bin", "games"
WEBSOCKET = "Upgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Version: 13\r\n"


def as_user(name):
    """Return the start of a command that runs as that user."""
    return ["setpriv", "--reuid", name, "--regid", str(pwd.getpwnam(name).pw_gid), "--init-groups"]


def readable_by(name, directory):
    """Return the files that a user can read, even one who knows their paths."""
    files = [path for path in directory.rglob("*") if path.is_file()]
    script = 'for path; do head -c 1 "$path" >/dev/null 2>&1 && echo "$path"; done'
    done = subprocess.run([*as_user(name), "sh", "-c", script, "sh", *files], capture_output=True)
    return {Path(line).name for line in done.stdout.decode().splitlines()}


@pytest.fixture(autouse=True)
def project():
    """A directory that everyone can enter, as a project's is, under a umask that hides nothing."""
    if os.geteuid():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Acting as others needs root.")
    usual = os.umask(0o002)
    with tempfile.TemporaryDirectory() as directory:
        os.chmod(directory, 0o755)
        yield Path(directory)
    os.umask(usual)


def http_ports(cluster):
    [worker] = cluster.scheduler_info["workers"].values()
    return cluster.scheduler_info["services"]["dashboard"], worker["services"]["dashboard"]


@pytest.mark.core
@pytest.mark.on("gridengine", "slurm+job")
def test_dashboards_and_logs_are_for_their_owner_alone(system, project):
    cluster, client = system.running(1, log_directory=project / "new/logs")
    assert client.submit(int, "secret").exception()
    for port in http_ports(cluster):
        assert http_status("127.0.0.1", port, "/health") == 200
        for path in ("/health", "/jobs", "/info/main/logs.html", "/metrics", "/nothing"):
            page = http_get("127.0.0.1", port, path, as_user(STRANGER))
            assert " 403 " in page
            assert "You have connected as another user" in page
        assert http_status("127.0.0.1", port, "/eventstream", as_user(STRANGER), WEBSOCKET) == 403

    cluster.shutdown()
    assert any("secret" in path.read_text() for path in project.rglob("worker.*.err"))
    assert not readable_by(STRANGER, project)
    assert not [path for path in project.rglob("*") if path.stat().st_mode & 0o077]


@pytest.mark.on("gridengine", "slurm+process")
def test_share_with_opens_dashboards_and_logs_and_no_key(system, project):
    logs = project / "logs"
    (logs / "0123abcd").mkdir(0o700, parents=True)  # as an earlier cluster has left them
    (logs / "0123abcd/worker.1.err").touch()
    logs.chmod(0o700)
    subprocess.run(
        ["setfacl", "-m", f"user:{STRANGER}:x,default:user:{STRANGER}:rx", logs], check=True
    )
    group = grp.getgrgid(pwd.getpwnam(HELP_DESK).pw_gid).gr_name
    cluster, client = system.running(1, log_directory=logs, share_with=[COLLEAGUE, f"@{group}"])
    client.scatter("secret")
    for port in http_ports(cluster):
        users = COLLEAGUE, HELP_DESK, STRANGER
        statuses = [http_status("127.0.0.1", port, "/health", as_user(name)) for name in users]
        assert statuses == [200, 200, 403]

    [job_id] = cluster.workers
    expected = {f"worker.{job_id}.out", f"worker.{job_id}.err"}
    expected |= {"scheduler.log"} if system.detached else set()
    for name in (COLLEAGUE, HELP_DESK):
        assert readable_by(name, project) - {"usage.json"} == expected
    assert not readable_by(STRANGER, project)


@pytest.mark.on("local")
def test_share_with_names_a_directory_with_other_files_and_leaves_it_closed(
    system, project, warned
):
    (project / "notes").touch()
    project.chmod(0o700)
    system.cluster(log_directory=project, share_with=COLLEAGUE)
    assert not readable_by(COLLEAGUE, project)
    assert warned(f"only the owner can enter {project}.")


@pytest.mark.parametrize(
    ("name", "message"),
    [("nogroup", "no user named 'nogroup'.*@group"), ("@x y", "no group named 'x y'")],
)
def test_an_unknown_name_in_share_with_is_refused(name, message):
    with pytest.raises(ValueError, match=f"Bad share_with.*{message}"):
        DRMAACluster(backend="local", share_with=name)


@pytest.mark.on("local")
def test_a_file_system_without_acls_is_named(system, commands, warned):
    commands("setfacl", "echo Operation not supported >&2; exit 1")
    system.cluster(share_with=COLLEAGUE)
    assert warned("shared the dashboards but not the logs (Operation not supported)")


@pytest.mark.on("local")
def test_a_worker_that_is_started_by_hand_is_private_too(system):
    cluster = system.cluster()
    options = ["--dashboard-address", "127.0.0.1:0"]
    worker = system.spawn(
        sys.executable, "-m", "dask", "worker", cluster.scheduler_address, *options
    )
    wait_until(lambda: cluster.scheduler_info["workers"])
    _, port = http_ports(cluster)
    statuses = [http_status("127.0.0.1", port, "/health", user) for user in ([], as_user(STRANGER))]
    assert statuses == [200, 403]
    worker.terminate()
    worker.communicate()


def python_as_stranger(system, program):
    """It may read every file, since it could not start this Python otherwise."""
    reading = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    command = [*as_user(STRANGER), *reading, "env", "HOME=/nowhere", sys.executable]
    return system.spawn(*command, "-uc", program)


@pytest.mark.core
@pytest.mark.on("local")
def test_another_users_client_is_refused_in_words(system):
    cluster = system.cluster(share_with=STRANGER)
    program = f"import distributed; distributed.Client({cluster.scheduler_address!r})"
    errors = python_as_stranger(system, program).stderr.read()
    assert "only the user who started the cluster" in errors.splitlines()[-1]
    assert not cluster.scheduler.client_comms


@pytest.mark.on("local")
def test_a_unix_socket_serves_only_its_own_user_and_a_key_still_serves_others(system):
    cluster = system.cluster(connection_file="key.json")
    names = {each.laddr for each in psutil.Process().net_connections("unix")}
    [name] = [name for name in names if name.endswith(f":{cluster.scheduler.port}")]
    name = name.replace("@", "\0", 1)
    with socket.socket(socket.AF_UNIX) as own:
        own.connect(name)
        assert own.recv(1)  # the scheduler's greeting
    program = (
        f"import dask_drmaa, socket; peer = socket.socket(socket.AF_UNIX); peer.connect({name!r})\n"
        "print(peer.recv(1))\n"
        "print(dask_drmaa.connect('key.json').scheduler_comm.comm.extra_info['cipher'][1])"
    )
    assert python_as_stranger(system, program).stdout.read().split() == ["b''", "TLSv1.3"]


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_the_kernel_names_a_peer_but_not_one_that_has_closed(host):
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, 0), family=family) as server:
        script = f"exec 3<>/dev/tcp/{host}/{server.getsockname()[1]}; read"
        peer = subprocess.Popen([*as_user(STRANGER), "bash", "-c", script], stdin=subprocess.PIPE)
        with server.accept()[0] as connection:
            assert peers.tcp_user(connection) == pwd.getpwnam(STRANGER).pw_uid
            peer.communicate()
            wait_until(lambda: peers.tcp_user(connection) is None)  # Linux calls it root's
