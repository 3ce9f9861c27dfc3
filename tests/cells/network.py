"""A network of the tests' own, for batch systems that need more than loopback. It takes root."""

import ctypes
import socket
import subprocess
from pathlib import Path

from .base import wait_until

ADDRESS = "192.0.2.1"
SECOND_HOST = "second"
_NEW_MOUNTS, _NEW_NETWORK = 0x20000, 0x40000000


def leave():
    """Move the calling thread to a new network, with all that it starts later."""
    if ctypes.CDLL(None, use_errno=True).unshare(_NEW_MOUNTS | _NEW_NETWORK):
        raise OSError(ctypes.get_errno(), "These tests need root, to make namespaces")
    _shell(f"""
        mount --make-rprivate /
        mount -t tmpfs -o mode=755 none /run
        ip link set lo up
        ip address add {ADDRESS}/32 dev lo
        ip route add default dev lo
        echo 127.0.0.1 localhost > /run/hosts
        echo {ADDRESS} {socket.gethostname()} >> /run/hosts
        echo 192.0.2.2 {SECOND_HOST} >> /run/hosts
        mount --bind /run/hosts /etc/hosts
        mount --bind /dev/null /etc/resolv.conf
    """)


def add_second_host(cell):
    """It has its own name and address, and our files. Returns what runs a command there."""
    cell.spawn("second host", "unshare", "--net", "--uts", "sleep", "infinity")
    pid = cell.daemons["second host"].pid
    wait_until(lambda: Path(f"/proc/{pid}/comm").read_text() == "sleep\n")
    enter = f"nsenter --target {pid} --net --uts"
    _shell(f"""
        ip link add near type veth peer name far netns {pid}
        ip link set near up
        ip route add 192.0.2.2 dev near src {ADDRESS}
        {enter} hostname {SECOND_HOST}
        {enter} ip address add 192.0.2.2/24 dev far
        {enter} ip link set far up
        {enter} ip link set lo up
    """)
    return enter.split()


def _shell(script):
    subprocess.run(["bash", "-ec", script], check=True)
