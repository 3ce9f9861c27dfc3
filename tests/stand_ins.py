"""Hundreds of workers on a small machine, for jobs that a real Slurm keeps queued.

A stand-in speaks the scheduler's protocol over real connections. It runs no task and holds no
bytes, but can copy a result only while another stand-in has it. When it is closed it ends its job,
and when its job is ended it vanishes.
"""

import asyncio
import contextlib
import os
import pickle
import resource
import subprocess
import sys
import threading
import time
from collections import Counter, defaultdict
from multiprocessing.connection import Connection, Pipe

from distributed import Worker
from distributed.comm import CommClosedError, connect, listen
from distributed.versions import get_versions

#: By key: the stand-ins that have it.
copies = Counter()


@contextlib.contextmanager
def stand_ins(cluster):
    """From another process, one connects for each name that is or comes in ``cluster.workers``."""
    here, there = Pipe()
    descriptor = there.fileno()
    process = subprocess.Popen([sys.executable, __file__, str(descriptor)], pass_fds=[descriptor])
    there.close()
    here.send((cluster.scheduler_address, cluster.security))
    here.recv()
    done = threading.Event()

    def tell_names():
        while not done.wait(0.25):
            here.send(set(cluster.workers))

    thread = threading.Thread(target=tell_names)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        here.close()
        process.kill()
        process.wait()


class StandIn:
    def __init__(self, name, scheduler, security, metrics):
        self.name, self.scheduler, self.security, self.metrics = name, scheduler, security, metrics
        self.keys = set()

    async def run(self):
        """Until the scheduler closes it."""
        arguments = self.security.get_connection_args("worker")
        place = f"{self.scheduler.partition(':')[0]}://127.0.0.1"
        async with contextlib.AsyncExitStack() as stack:
            listener = listen(place, self._answer, **self.security.get_listen_args("worker"))
            self.address = (await stack.enter_async_context(listener)).contact_address
            stream, calls = [await connect(self.scheduler, **arguments) for _ in range(2)]
            stack.callback(stream.abort)
            stack.callback(calls.abort)
            stack.callback(lambda: self._drop(self.keys.copy()))
            beating = asyncio.ensure_future(self._beat(calls, await self._join(stream)))
            stack.callback(beating.cancel)
            with contextlib.suppress(CommClosedError):
                await self._follow(stream)

    async def _follow(self, stream):
        while True:
            messages = await stream.read()
            if any(each["op"] == "close" for each in messages):
                return
            if replies := [reply for each in messages for reply in self._obey(**each)]:
                await stream.write([{**each, "stimulus_id": "-"} for each in replies])

    async def _join(self, stream):
        message = {"op": "register-worker", "reply": False, "stimulus_id": "-", **self._news()}
        message.update(name=self.name, server_id=str(self.name), status="running", nanny=None)
        message.update(nthreads=1, memory_limit=2 * 10**9, resources={}, local_directory="")
        await stream.write({**message, "services": {}, "extra": {}, "versions": get_versions()})
        return await stream.read()

    def _news(self):
        return {"address": self.address, "now": time.time(), "metrics": self.metrics}

    async def _beat(self, calls, reply):
        with contextlib.suppress(CommClosedError):
            while reply["status"] == "OK":
                await asyncio.sleep(reply["heartbeat-interval"])
                await calls.write({"op": "heartbeat_worker", **self._news()})
                reply = await calls.read()

    async def _answer(self, comm):
        with contextlib.suppress(CommClosedError):
            while (await comm.read())["op"] != "close":
                await comm.write({"status": "OK", "result": ()})
        comm.abort()

    def _obey(self, op, **message):
        if op == "compute-task":
            self._take([message["key"]])
            result = {"nbytes": 10**5, "type": pickle.dumps(int), "typename": "int"}
            reply = {"op": "task-finished", "key": message["key"], "run_id": message["run_id"]}
            times = [{"action": "compute", "start": time.time() - 0.01, "stop": time.time()}]
            yield {**reply, **result, "status": "OK", "metadata": {}, "startstops": times}
        elif op == "acquire-replicas":
            self._take(keys := [key for key in message["who_has"] if copies[key]])
            yield {"op": "add-keys", "keys": keys}
        elif op in ("remove-replicas", "free-keys"):
            self._drop(message["keys"])
            yield from ({"op": "release-worker-data", "key": key} for key in message["keys"])
        elif op == "worker-status-change":
            yield {"op": op, "status": message["status"]}

    def _take(self, keys):
        copies.update(set(keys) - self.keys)
        self.keys.update(keys)

    def _drop(self, keys):
        copies.subtract(self.keys.intersection(keys))
        self.keys.difference_update(keys)


async def serve(driver):
    scheduler, security = driver.recv()
    metrics = await Worker("tcp://127.0.0.1:1", dashboard=False).get_metrics()  # never started
    driver.send("ready")
    seen, running = set(), {}
    while True:
        names = await asyncio.to_thread(driver.recv)
        while driver.poll():
            names = driver.recv()
        for name in names - seen:
            running[name] = asyncio.ensure_future(StandIn(name, scheduler, security, metrics).run())
            await asyncio.sleep(0.002)
        seen |= names
        for name in running.keys() - names:
            running.pop(name).cancel()
        closed = defaultdict(list)
        for name in [name for name, task in running.items() if task.done()]:
            running.pop(name).result()
            array, _, index = name.partition("_")
            closed[array].append(index)
        # dask-jobqueue's names are not job ids, but it cancels its jobs without waiting for them.
        if job_ids := [f"{it}_[{','.join(closed[it])}]" for it in closed if it.isdigit()]:
            await asyncio.to_thread(subprocess.run, ["scancel", "--quiet", *job_ids])


if __name__ == "__main__":
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with contextlib.suppress(EOFError):
        asyncio.run(serve(Connection(int(sys.argv[1]))))
    os._exit(0)
