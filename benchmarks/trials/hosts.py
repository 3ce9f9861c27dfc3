"""Network namespaces that stand for two nodes, linked to each other and to this host."""

import contextlib
import itertools
import os
import subprocess
import sys
from pathlib import Path


def _ip(namespace, command):
    subprocess.run(["ip", *(["-n", namespace] if namespace else []), *command.split()], check=True)


@contextlib.contextmanager
def separate_hosts():
    """Give the keywords with which a cluster's jobs go to the two nodes in turn. It takes root."""
    stem = f"bench{os.getpid()}"
    namespaces = [None, f"{stem}a", f"{stem}b"]
    addresses = [f"10.214.{os.getpid() % 250}.{number}" for number in (1, 2, 3)]
    with contextlib.ExitStack() as stack:
        for namespace in namespaces[1:]:
            _ip(None, f"netns add {namespace}")
            stack.callback(_ip, None, f"netns delete {namespace}")
            _ip(namespace, "link set lo up")
        for near, far in itertools.combinations(range(3), 2):
            link = f"{stem}-{near}{far}"
            _ip(namespaces[near], f"link add {link} type veth peer {link} netns {namespaces[far]}")
            for end, other in [(near, far), (far, near)]:
                pair = f"{addresses[end]} peer {addresses[other]}"
                _ip(namespaces[end], f"address add {pair} dev {link}")
                _ip(namespaces[end], f"link set {link} up")
        python = Path("python-on-a-node").absolute()
        python.write_text(
            "#!/bin/sh\n"
            f"node=$(flock {python}.lock sh -c "
            f"'rmdir {python}.turn 2>/dev/null && echo b || {{ mkdir {python}.turn; echo a; }}')\n"
            f'exec ip netns exec {stem}$node {sys.executable} "$@"\n'
        )
        python.chmod(0o755)
        yield {"python": str(python), "scheduler_options": {"host": addresses[0]}}
