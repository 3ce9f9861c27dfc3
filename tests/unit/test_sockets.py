"""Our sockets move much in one call, and leave the process as it was."""

import contextlib
import os
import socket
import ssl
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from distributed import Security

from dask_drmaa.dask_ext import sockets

pytestmark = pytest.mark.core
RECORD = 2**14
DATA = os.urandom(6 * RECORD)


@pytest.fixture
def pair():
    """A sender and a receiver, which never wait, as Tornado's."""
    security, (near, far) = Security.temporary(), socket.socketpair()
    server = security.get_listen_args("worker")["ssl_context"]
    client = security.get_connection_args("worker")["ssl_context"]
    server.sslsocket_class = client.sslsocket_class = sockets.TLSSocket
    with ThreadPoolExecutor() as threads:
        accepting = threads.submit(server.wrap_socket, near, server_side=True)
        with client.wrap_socket(far) as receiver, accepting.result() as sender:
            sender.setblocking(False)
            receiver.setblocking(False)
            yield sender, receiver


def receive(receiver):
    buffer = bytearray(2**20)
    return buffer[: receiver.recv_into(buffer, len(buffer))]


def test_one_call_reads_all_records_that_have_come(pair):
    sender, receiver = pair
    assert sender.send(DATA) == len(DATA)
    assert receive(receiver) == DATA
    with pytest.raises(ssl.SSLWantReadError):
        receive(receiver)


def test_more_than_a_socket_holds_arrives_whole(pair):
    sender, receiver = pair
    data, sent, received = memoryview(os.urandom(10**7)), 0, bytearray()
    while len(received) < len(data):
        with contextlib.suppress(ssl.SSLWantWriteError):
            sent += sender.send(data[sent:]) if sent < len(data) else 0
        with contextlib.suppress(ssl.SSLWantReadError):
            received += receive(receiver)
    assert received == data


def test_the_end_of_a_connection_is_seen_after_the_last_data(pair):
    sender, receiver = pair
    sender.send(DATA)
    sender.close()
    assert receive(receiver) == DATA
    assert receive(receiver) == b""


def test_nothing_is_read_after_a_forged_record(pair):
    sender, receiver = pair
    sender.send(DATA)
    os.write(sender.fileno(), b"\x17\x03\x03\x00\x40" + bytes(64))
    sender.send(DATA)
    assert receive(receiver) == DATA
    try:
        assert receive(receiver) == b""
    except OSError as error:
        assert not isinstance(error, ssl.SSLWantReadError)


@pytest.mark.parametrize("interval", [0.005, 0.0123, 0.000249])
def test_the_switch_interval_stays_as_it_was_set(pair, interval, request):
    sender, receiver = pair
    usual = sys.getswitchinterval()
    request.addfinalizer(lambda: sys.setswitchinterval(usual))
    sys.setswitchinterval(interval)
    before = sys.getswitchinterval()
    for _ in range(100):
        sender.send(DATA)
        receive(receiver)
    with pytest.raises(ssl.SSLWantReadError):
        receive(receiver)
    assert sys.getswitchinterval() == before


def test_an_interval_that_a_task_sets_during_a_transfer_stays(request):
    usual = sys.getswitchinterval()
    request.addfinalizer(lambda: sys.setswitchinterval(usual))
    with sockets._short_switch_interval():
        sys.setswitchinterval(0.02)
    assert sys.getswitchinterval() == pytest.approx(0.02)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_during_a_transfer_starts_as_usual():
    usual, began = sys.getswitchinterval(), threading.Event()

    def transfer():
        with sockets._short_switch_interval():
            began.set()
            time.sleep(0.2)

    with ThreadPoolExecutor() as threads:
        threads.submit(transfer)
        began.wait()
        if not (pid := os.fork()):
            free = sockets._interval_lock.acquire(blocking=False)
            os._exit(0 if free and sys.getswitchinterval() == usual else 1)
    assert os.waitpid(pid, 0) == (pid, 0)


@pytest.fixture
def unix_pair():
    """As ``pair``, with the small buffers that most sites allow."""
    near, far = (sockets.UnixSocket(("127.0.0.1", 0), end.detach()) for end in socket.socketpair())
    with near, far:
        near.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 212992)
        yield near, far


@pytest.mark.parametrize("turn_seconds", [0, 0.05])
def test_a_very_large_message_crosses_a_unix_socket_whole(unix_pair, monkeypatch, turn_seconds):
    monkeypatch.setattr(sockets, "_TURN_SECONDS", turn_seconds)
    sender, receiver = unix_pair
    data, buffer = memoryview(os.urandom(2 * 10**7)), memoryview(bytearray(2 * 10**7))

    def move_all(move, view):
        while view:
            with contextlib.suppress(BlockingIOError):
                view = view[move(view) :]

    with ThreadPoolExecutor() as threads:
        threads.submit(move_all, sender.send, data)
        move_all(receiver.recv_into, buffer)
    assert buffer == data


def test_a_unix_socket_gives_the_event_loop_a_turn_though_more_has_come(unix_pair, monkeypatch):
    monkeypatch.setattr(sockets, "_TURN_SECONDS", 0)
    sender, receiver = unix_pair
    for _ in range(2):
        os.write(sender.fileno(), DATA)
    assert receiver.recv_into(bytearray(len(DATA))) == len(DATA)
    with pytest.raises(BlockingIOError):
        receive(receiver)
    assert receive(receiver) == DATA


def test_the_end_of_a_unix_connection_is_seen_after_the_last_data(unix_pair):
    sender, receiver = unix_pair
    sender.send(DATA)
    sender.close()
    assert (receive(receiver), receive(receiver)) == (DATA, b"")
