"""Ask Linux which user is at the other end of a connection on this host."""

import functools
import os
import socket
import struct
import sys

import psutil

#: A socket that is bound to one of these listens on all addresses.
EVERYWHERE = ("0.0.0.0", "::", "")
#: Several users may appear under this id: those that a container does not know, and those whose
#: jobs a batch system runs as "nobody".
_NOBODY = 65534

# The request and the answer of sock_diag(7), each behind a netlink header. An endpoint pair is two
# ports and two addresses.
_REQUEST, _ANSWER = struct.Struct("=IHH8xBB2xI36s4xq"), struct.Struct("=4xH10x4x36s24xII")
_ENDPOINTS = struct.Struct("!HH16s16s")
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_ALL_STATES, _NO_COOKIE = 2**32 - 1, -1


def can_tell_users_apart() -> bool:
    """Return whether a peer with this process's user id is surely the same user."""
    return sys.platform == "linux" and os.geteuid() != _NOBODY


def is_this_host(ip: str) -> bool:
    return ip.startswith("127.") or ip == "::1" or ip in _own_addresses()


@functools.cache
def _own_addresses() -> set[str]:
    return {each.address for addresses in psutil.net_if_addrs().values() for each in addresses}


def is_own(connection: socket.socket) -> bool:
    """Return whether the peer of a Unix socket runs as the same user as this process."""
    answer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
    _, user, _ = struct.unpack("iII", answer)
    return bool(user == os.geteuid())


def tcp_user(connection: socket.socket) -> int | None:
    """Return the id of the user who holds the other end of a TCP connection.

    Returns None if that end is on another host or has been closed, or if the kernel does not say.
    """
    try:
        (peer, peer_port, *_), (own, port, *_) = connection.getpeername(), connection.getsockname()
        ips = (socket.inet_pton(connection.family, ip.partition("%")[0]) for ip in (peer, own))
        endpoints = _ENDPOINTS.pack(peer_port, port, *ips)
        header = _REQUEST.size, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST
        query = connection.family, socket.IPPROTO_TCP, _ALL_STATES, endpoints, _NO_COOKIE
        with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel:
            kernel.send(_REQUEST.pack(*header, *query))
            kind, found, user, inode = _ANSWER.unpack_from(kernel.recv(4096))
    except (AttributeError, OSError, struct.error):  # only Linux has AF_NETLINK
        return None
    # Without such a connection, Linux answers with any socket that listens on the peer's port.
    # For a closed socket, it gives user 0 and no inode.
    has_both_ports = _ENDPOINTS.unpack(found)[:2] == (peer_port, port)
    return int(user) if kind == _SOCK_DIAG_BY_FAMILY and has_both_ports and inode else None
