"""The owner's other processes need only the scheduler's address, and are told of trouble."""

import gc
import socket
import ssl
import sys
from pathlib import Path

import distributed
import pytest
from cells import wait_until
from cells.base import free_ports
from distributed import Client, Security
from helpers import stays

KEYS = Path(".cache/dask-drmaa/keys")


def plain(system, address, code=""):
    """Run ``code`` with a client, in a process that imports nothing of ours by hand."""
    program = f"import distributed; client = distributed.Client({address!r})\n{code}"
    return system.spawn(sys.executable, "-uc", program)


@pytest.mark.core
@pytest.mark.on("gridengine", "slurm+job")
def test_a_plain_client_and_a_worker_started_by_hand_find_the_key(system):
    cluster, client = system.running(1)
    address = cluster.scheduler_address
    code = "print(client.gather(client.submit(abs, client.scatter(-7, direct=True)), direct=True))"
    assert plain(system, address.replace("127.0.0.1", "localhost"), code).stdout.read() == "7\n"

    options = "--name by-hand --no-nanny --no-dashboard --dashboard-address 127.0.0.1:0"
    worker = system.spawn(sys.executable, "-m", "dask", "worker", address, *options.split())
    data = client.submit(abs, -3, workers=list(cluster.workers))
    assert client.submit(abs, data, workers=["by-hand"]).result(60) == 3
    worker.kill()
    cluster.shutdown()
    wait_until(lambda: not list(KEYS.iterdir()))


@pytest.mark.on("local")
def test_the_key_goes_when_the_driver_is_killed(system):
    driver = system.driver("cluster = DRMAACluster(); print(); input()")
    driver.stdout.readline()
    assert list(KEYS.iterdir())
    driver.kill()
    wait_until(lambda: not list(KEYS.iterdir()))


@pytest.mark.on("local")
def test_the_right_key_is_found_among_stale_damaged_and_configured_ones(system, monkeypatch):
    [port] = free_ports(1)
    with system.unopened(scheduler_port=port):
        [stale] = [path.read_text() for path in KEYS.iterdir()]
    (KEYS / f"{port}@{socket.gethostname()}@0@0.json").write_text(stale)
    (KEYS / f"{port}@login2@login2@0.json").write_text("{")
    sites = Security.temporary()
    for name, text in {"CA_FILE": sites.tls_ca_file, "CLIENT__CERT": sites.tls_client_cert}.items():
        monkeypatch.setenv(f"DASK_DISTRIBUTED__COMM__TLS__{name}", text)
    monkeypatch.setenv("DASK_DISTRIBUTED__COMM__TLS__CLIENT__KEY", sites.tls_client_key)

    # This client may also come before the cluster.
    script = plain(system, f"drmaa://127.0.0.1:{port}", "print(client.scheduler_info()['id'])")
    cluster = system.cluster(scheduler_port=port)
    assert script.stdout.read() == f"{cluster.scheduler.id}\n"


@pytest.mark.core
@pytest.mark.on("local")
def test_a_task_connects_to_another_cluster_by_its_address(system):
    def identify(address):
        with Client(address, set_as_default=False) as inner:
            return inner.scheduler_info()["id"]

    (_, client), other = system.running(1), system.cluster()
    assert client.submit(identify, other.scheduler_address).result() == other.scheduler.id


@pytest.mark.on("local")
def test_without_a_home_directory_the_same_process_still_connects(system, warned):
    Path(".cache").touch()
    cluster = system.cluster()
    assert warned("Other processes cannot connect by the scheduler's address alone")
    with Client(cluster.scheduler_address) as client:
        assert client.scheduler_info()["id"] == cluster.scheduler.id


@pytest.mark.on("local")
def test_a_plain_client_wakes_an_idle_pool_and_gets_the_error_of_a_failed_one(system):
    cluster, _ = system.running(1, max_idle=2)
    wait_until(lambda: not cluster.workers)
    assert plain(system, cluster.scheduler_address, "client.wait_for_workers(1)").wait(90) == 0

    failing = system.cluster(n_workers=1, job_script_prologue=["false"])
    errors = plain(system, failing.scheduler_address, "client.wait_for_workers(1)").stderr.read()
    assert "WorkerStartError" in errors
    assert "The prologue ended with status 1" in errors


@pytest.mark.on("local")
def test_a_client_with_nothing_of_ours_is_told_why_it_waits(system):
    cluster = system.cluster(security=False, max_idle=1)
    script = plain(system, cluster.scheduler_address, "client.wait_for_workers(2)")
    assert "no more have been asked for" in script.stderr.readline()
    assert "Call scale(n)" in script.stderr.readline()
    cluster.scale(1)
    assert any("call client.submit(abs, 0).result() first" in line for line in script.stderr)
    wait_until(lambda: not cluster.workers)
    stays(lambda: not cluster.workers, 1)


@pytest.mark.on("local", "local+process")
def test_only_a_process_that_is_ours_alone_is_tuned_and_none_has_ssl_patched(system):
    def settings():
        loader = distributed.client._maybe_call_security_loader
        return gc.get_threshold()[0], ssl.SSLContext.sslsocket_class, loader.__module__

    usual = gc.get_threshold()[0], ssl.SSLSocket, "distributed.client"
    _, client = system.running(1)
    assert settings() == client.submit(settings).result() == usual
    threshold = 50_000 if system.detached else usual[0]
    assert client.run_on_scheduler(settings) == (threshold, *usual[1:])
