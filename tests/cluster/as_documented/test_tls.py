"""Our TLS sockets move many records in a call, and leave the process as it was."""

import hashlib
import os
import ssl
import sys

import pytest

from dask_drmaa.dask_ext import tls

pytestmark = pytest.mark.core


def test_workers_use_them_and_tasks_have_pythons_usual_interval(system):
    cluster, client = system.running(2)
    sender, receiver = cluster.workers
    data = client.submit(os.urandom, 2 * 10**7, workers=[sender])

    def look(data):
        kind = ssl.SSLContext.sslsocket_class
        return hashlib.sha256(data).digest(), kind.__module__, sys.getswitchinterval()

    seen = client.submit(look, data, workers=[receiver]).result()
    assert seen == (hashlib.sha256(data.result()).digest(), tls.__name__, 0.005)
