"""Workers on a second host: a network namespace, with one link to ours."""

import hashlib
import os
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from urllib.request import urlopen

import distributed
import pytest
from cells import wait_until
from cells.base import free_ports
from helpers import http_status, keeper_of

from dask_drmaa import WorkerStartError


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


@pytest.fixture
def node():
    name, net = f"dd{os.getpid()}", f"10.213.{os.getpid() % 250}"
    if subprocess.run(["ip", "netns", "add", name], capture_output=True).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Network namespaces need root.")
    try:
        ip(f"link add {name} type veth peer name fabric netns {name}")
        ip(f"address add {net}.1/30 dev {name}")
        ip(f"link set {name} up")
        ip(f"-n {name} address add {net}.2/30 dev fabric")
        ip(f"-n {name} link set fabric up")
        ip(f"-n {name} link set lo up")
        python = ["ip", "netns", "exec", name, sys.executable]
        yield SimpleNamespace(link=name, ours=f"{net}.1", theirs=f"{net}.2", python=python)
    finally:
        subprocess.run(["ip", "link", "delete", name])
        ip(f"netns delete {name}")


def test_an_unreachable_scheduler_is_named_with_the_option_to_change(system, node):
    cluster = system.cluster(python=node.python, death_timeout=1, n_workers=1)
    with pytest.raises(WorkerStartError) as raised:
        cluster.wait_for_workers(1, timeout=120)
    assert f"No worker reached the scheduler at {cluster.scheduler_address}." in str(raised.value)
    assert "contact_address" in str(raised.value)


def test_listening_advertising_interface_and_ports_are_set_apart(system, node):
    cluster, client = system.running(
        2,
        cores=2,
        processes=2,
        python=node.python,
        interface="fabric",
        worker_extra_args="--worker-port 9000:9003 --nanny-port 9010:9013",
        scheduler_options={"host": "0.0.0.0", "port": "9100:9150", "contact_address": node.ours},
    )
    assert client.submit(abs, -1).result(60) == 1
    assert 9100 <= cluster.scheduler.port <= 9150
    workers = cluster.scheduler.workers.values()
    assert {each.address for each in workers} == {
        f"drmaa://{node.theirs}:{p}" for p in (9000, 9001)
    }
    assert {each.nanny for each in workers} == {f"drmaa://{node.theirs}:{p}" for p in (9010, 9011)}
    assert cluster.scheduler_address == f"drmaa://{node.ours}:{cluster.scheduler.port}"


def test_tls_is_used_between_hosts_and_a_unix_socket_within_one(system, node):
    cluster, client = system.running(1, scheduler_options={"host": node.ours})
    # Without a nanny too, a worker advertises the address by which it reaches the scheduler.
    cluster.start_workers(2, python=node.python, nanny=False)
    client.wait_for_workers(3, timeout=90)
    near, *far = sorted(client.nthreads())
    assert [address.split(":")[1] for address in far] == [f"//{node.theirs}"] * 2

    data = client.submit(os.urandom, 2 * 10**7, workers=[far[0]])

    def look(data):
        pool = distributed.get_worker().rpc
        families = {comm.stream.socket.family for comm in pool.available[far[0]]}
        return hashlib.sha256(data).digest(), families, sys.getswitchinterval()

    for address, family in [(far[1], socket.AF_UNIX), (near, socket.AF_INET)]:
        seen = client.submit(look, data, workers=[address], pure=False).result()
        assert seen == (hashlib.sha256(data.result()).digest(), {family}, 0.005)
        if address != near:  # so that the next one fetches from the first
            client.retire_workers([address])

    # A plain client on the other host, which fetches from a worker on this one.
    program = (
        f"import distributed; client = distributed.Client({cluster.scheduler_address!r})\n"
        f"print(client.gather(client.submit(abs, -7, workers={near!r}), direct=True))\n"
        f"print(client.rpc.available[{near!r}].pop().extra_info['cipher'][1])"
    )
    assert system.spawn(*node.python, "-c", program).stdout.read().split() == ["7", "TLSv1.3"]


def test_another_host_reads_only_a_dashboard_that_was_put_on_the_network(system, node, warned):
    Path("script").write_text('#!/bin/bash\nexec dask worker "$1" --nthreads 1 --host 127.0.0.1\n')
    cluster, _ = system.running(1, script="script", dashboard_address=":0")
    assert warned("anyone on another host can read the dashboard")
    [worker] = cluster.scheduler.workers.values()
    for port, status in [
        (cluster.scheduler.http_server.port, 200),
        (worker.services["dashboard"], 403),
    ]:
        assert http_status(node.ours, port, "/health", node.python[:-1]) == status


def test_workers_exit_by_themselves_when_the_login_node_dies(system, node):
    driver = system.driver(
        f"""
        import dask
        dask.config.set({{f"distributed.comm.timeouts.{{n}}": "11s" for n in ("tcp", "connect")}})
        cluster = DRMAACluster(python={node.python}, scheduler_options={{"host": "{node.ours}"}})
        cluster.scale(1); cluster.wait_for_workers(1)
        print("ready"); time.sleep(600)
        """
    )
    assert driver.stdout.readline() == "ready\n", driver.stderr.read()
    keeper = keeper_of(driver)
    driver.suspend()
    ip(f"link set {node.link} down")  # so that not even a reset gets through
    keeper.kill()
    driver.kill()
    assert system.queue()
    wait_until(lambda: not system.queue(), 90)


@pytest.mark.on("local")
def test_the_dashboard_listens_on_each_address_of_a_list(system):
    ports = free_ports(2)
    addresses = ",".join(f"127.0.0.1:{port}" for port in ports)
    system.cluster(scheduler_options={"dashboard_address": addresses})
    for port in ports:
        assert urlopen(f"http://127.0.0.1:{port}/health").read() == b"ok"
