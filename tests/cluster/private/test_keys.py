"""Others on the same machine can neither connect nor read a key."""

import asyncio
import io
import logging
import os
import socket
import ssl
import stat
from pathlib import Path

import psutil
import pytest
from cells import wait_until
from distributed import Client, Security
from distributed.core import rpc
from helpers import keeper_of

import dask_drmaa
from dask_drmaa.dask_ext import credentials

pytestmark = pytest.mark.core


async def ask(address, security):
    arguments = {**security.get_connection_args("client"), "require_encryption": False}
    async with rpc(address, connection_args=arguments, timeout=1) as remote:
        return await remote.identity()


def test_another_key_does_not_get_in(system):
    cluster, _ = system.running(1)
    [worker] = cluster.scheduler.workers.values()
    stranger = Security.temporary()
    stranger.tls_ca_file = cluster.security.tls_ca_file  # it even trusts our certificate
    for address in (cluster.scheduler_address, worker.address, worker.nanny):
        tls, tcp = (address.replace("drmaa", scheme) for scheme in ("tls", "tcp"))
        for spelling in (address, tls):
            assert asyncio.run(ask(spelling, cluster.security))["type"]
        for guess, security in [(tls, stranger), (tcp, Security())]:
            with pytest.raises(OSError):
                asyncio.run(ask(guess, security))
    # Nor does a worker of the same user's earlier cluster, whose port this one has got.
    with pytest.raises(OSError, match=r"Permission denied.*does not fit: self.signed certificate"):
        Client(cluster.scheduler_address, security=credentials.resolve(True))


@pytest.mark.on("local")
@pytest.mark.parametrize("how", ["is silent", "leaves the answer unread", "speaks no TLS"])
def test_a_peer_that_merely_ends_while_it_connects_is_not_warned_of(system, monkeypatch, how):
    shown, logged = io.StringIO(), io.StringIO()
    monkeypatch.setattr(
        logging.getLogger("distributed"), "handlers", [logging.StreamHandler(shown)]
    )
    cluster = system.cluster()
    logging.getLogger("distributed").addHandler(logging.StreamHandler(logged))  # has no filter
    context = cluster.security.get_connection_args("worker")["ssl_context"]
    hello = ssl.MemoryBIO()
    with pytest.raises(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), hello).do_handshake()
    with socket.create_connection(("127.0.0.1", cluster.scheduler.port)) as peer:
        if how != "is silent":
            peer.sendall(b"x" * 5 if how == "speaks no TLS" else hello.read())
            peer.recv(1)
    wait_until(lambda: "TLS handshake failed" in logged.getvalue())
    assert ("TLS handshake failed" in shown.getvalue()) == (how == "speaks no TLS")


@pytest.mark.on("all")
def test_keys_are_for_their_owner_alone_and_go_at_close(system):
    cluster, client = system.running(1, connection_file="key.json")
    key = cluster.security.tls_worker_key.splitlines()[1]
    private = Path(cluster.script).parent
    [published] = Path(".cache/dask-drmaa/keys").iterdir()
    for path in [private, *private.iterdir(), Path("key.json"), published, *published.parents[:3]]:
        assert not stat.S_IMODE(path.stat().st_mode) & 0o077

    worker = psutil.Process(client.submit(os.getpid).result())
    processes = [keeper_of(), worker, *worker.parents()[:3]]
    public = [f"{process.cmdline()} {process.environ()}" for process in processes]
    public += [cluster.job_script(), str(cluster.get_logs()), cluster._repr_html_()]
    if system.name != "local":
        public.append(system.cell.describe(*cluster.workers))
    with dask_drmaa.connect("key.json", set_as_default=False) as other:
        assert other.submit(abs, -1).result() == 1

    cluster.close()
    public += [path.read_text() for path in Path().rglob("*") if path.is_file()]
    assert not [text for text in public if key in text]


def test_by_default_only_tls_ports_are_open_beyond_loopback(system):
    cluster, client = system.running(1, scheduler_options={"host": None, "dashboard_address": None})
    [worker] = cluster.scheduler.workers.values()
    process = psutil.Process(client.submit(os.getpid).result())
    listening = {
        each.laddr.port: each.laddr.ip
        for owner in (psutil.Process(), process)
        for each in owner.net_connections()
        if each.status == "LISTEN"
    }
    dashboard = cluster.scheduler.http_server.port
    assert listening[dashboard] == listening[worker.services["dashboard"]] == "127.0.0.1"
    assert listening[cluster.scheduler.port] in ("0.0.0.0", "::")  # it may be on both
    with Client(cluster.scheduler_address) as plain:
        assert (
            cluster.dashboard_link == plain.dashboard_link == f"http://127.0.0.1:{dashboard}/status"
        )


def test_a_task_can_start_a_client_of_its_own(system):
    def nested():
        from distributed import worker_client

        with worker_client() as client, Client(client.scheduler.address) as by_address:
            return by_address.submit(abs, client.submit(abs, -3).result()).result()

    _, client = system.running(1, env={"HOME": "/nowhere"})
    assert client.submit(nested).result(60) == 3


def test_security_can_be_turned_off(system):
    cluster, _ = system.running(1, security=False)
    assert cluster.scheduler_address.startswith("tcp://")
    with Client(cluster.scheduler_address) as client:
        assert client.submit(abs, -1).result() == 1


def test_a_security_object_with_files_is_used(system, tmp_path):
    made = Security.temporary()
    (tmp_path / "cert").write_text(made.tls_ca_file)
    (tmp_path / "key").write_text(made.tls_client_key)
    roles = ("client", "scheduler", "worker")
    paths = {
        f"tls_{role}_{part}": str(tmp_path / part) for role in roles for part in ("cert", "key")
    }
    cluster, _ = system.running(1, security=Security(tls_ca_file=str(tmp_path / "cert"), **paths))
    address = cluster.scheduler_address
    for given in [(address, made), (address.replace("drmaa", "tls"), made), (address, None)]:
        with Client(given[0], security=given[1]) as client:
            assert client.submit(abs, -1).result() == 1
            assert client.scheduler_comm.comm.extra_info["cipher"]
