"""Workers on a second host: a network namespace, with one link to ours."""

import os
import subprocess
import sys
from types import SimpleNamespace
from urllib.request import urlopen

import pytest
from cells import wait_until
from cells.base import free_ports
from helpers import keeper_of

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
    assert {each.address for each in workers} == {f"tls://{node.theirs}:{p}" for p in (9000, 9001)}
    assert {each.nanny for each in workers} == {f"tls://{node.theirs}:{p}" for p in (9010, 9011)}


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
