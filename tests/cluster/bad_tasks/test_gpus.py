"""Results return to a GPU, and a broken CUDA context costs one task.

The tests that are marked ``gpu`` need a real one, with CuPy and PyTorch. Run them with ``--gpu``.
"""

import os

import pytest
from cells import wait_until
from distributed import wait
from helpers import end_all_jobs, write_module

GPU = {"resources": {"GPU": 1}}


@pytest.mark.on("slurm")
def test_a_task_follows_a_stored_input_that_only_a_gpu_can_load(system):
    write_module(
        "device.py",
        """
        import os
        class Array:
            def __reduce__(self): return load, ()
        def load():
            assert os.environ.get("CUDA_VISIBLE_DEVICES"), "no CUDA-capable device is detected"
            return Array()
        def make():
            with open("runs", "a") as runs: runs.write("x")
            return Array()
        """,
    )
    cluster, client = system.running(1)
    pool = cluster.add_pool("gpu", gpus=1, **GPU)
    pool.adapt(idle_timeout=1)
    wait(array := client.submit(lambda: __import__("device").make(), **GPU))
    wait_until(lambda: not pool.workers)
    job_id = client.submit(lambda _: os.environ["DRMAA_JOB_ID"], array).result(90)
    assert (cluster.jobs[job_id].pool, os.path.getsize("runs")) == ("gpu", 1)


def test_a_result_that_only_pickle_can_send_is_handed_over(system, own_module):
    """Dask's own serializer fails in this way for PyTorch's tensors on a GPU."""
    device = own_module(
        """
        from distributed.protocol import dask_serialize
        class Tensor: pass
        @dask_serialize.register(Tensor)
        def serialize(tensor): raise TypeError("can't convert cuda:0 device type tensor to numpy")
        """
    )
    cluster, client = system.running(2, max_store=0)
    first, _ = cluster.workers
    wait(tensors := client.submit(lambda: {"x": [device.Tensor()]}, workers=[first]))
    cluster.stop_workers(first, sync=True)
    assert client.submit(len, tensors).result(60) == 1


def test_a_worker_whose_cuda_driver_reports_a_lasting_error_is_restarted(system, warned):
    write_module(
        "driver.py",
        """
        from unittest.mock import Mock
        from dask_drmaa.utils import cuda
        def set_last(*arguments):
            arguments[-1]._obj.value = 1
        driver = Mock(cuDeviceGetCount=set_last, cuDevicePrimaryCtxGetState=set_last)
        driver.cuDevicePrimaryCtxRetain = driver.cuCtxPushCurrent_v2 = lambda *_: 0
        driver.cuStreamQuery.return_value = 0
        cuda.loaded_driver = lambda: driver
        """,
    )

    def kernel(is_bad):
        query = __import__("driver").driver.cuStreamQuery
        if is_bad:
            query.return_value = 700
        assert not query(), "an illegal memory access"

    cluster, client = system.running(1, cores=2)
    futures = [client.submit(kernel, number == 1, pure=False) for number in range(8)]
    wait(futures, 90)
    assert [future.status == "error" for future in futures] == [number == 1 for number in range(8)]
    assert "an illegal memory access" in str(futures[1].exception())
    assert (len(cluster.jobs), len(warned("CUDA has stopped working"))) == (1, 1)


def on_gpu():
    import cupy
    import torch

    with open("runs", "a") as runs:
        runs.write("x")
    return {"cupy": cupy.arange(10**6), "torch": [torch.arange(10**6, device="cuda")]}


def devices_and_sums(arrays):
    array, [tensor] = arrays["cupy"], arrays["torch"]
    return array.device.id, int(array.sum()), str(tensor.device), int(tensor.sum())


def by_value(function):
    """Return a copy of a function that workers can unpickle without this module."""
    return type(function)(function.__code__, {"__name__": "__main__"})


ON_GPU = 0, sum(range(10**6)), "cuda:0", sum(range(10**6))


@pytest.mark.gpu
@pytest.mark.on("local")
@pytest.mark.parametrize("through", ["store", "hand-over"])
def test_results_come_back_to_a_real_gpu(system, through):
    cluster, client = system.running(1, gpus=1, max_store="1GiB" if through == "store" else 0)
    [first] = cluster.workers
    wait(arrays := client.submit(by_value(on_gpu)))
    if through == "store":
        end_all_jobs(system, cluster)
        cluster.scale(1)
    else:
        cluster.scale(2)
        cluster.wait_for_workers(2)
        cluster.stop_workers(first, sync=True)
    assert client.submit(by_value(devices_and_sums), arrays).result(90) == ON_GPU
    assert os.path.getsize("runs") == 1


@pytest.mark.gpu
@pytest.mark.on("local")
def test_a_task_goes_to_a_real_gpu_for_its_stored_input(system):
    cluster, client = system.running(1, env={"CUDA_VISIBLE_DEVICES": ""})
    pool = cluster.add_pool("gpu", gpus=1, env={}, **GPU)
    pool.adapt(idle_timeout=1)
    wait(arrays := client.submit(by_value(on_gpu), **GPU))
    wait_until(lambda: not pool.workers)
    assert client.submit(by_value(devices_and_sums), arrays).result(90) == ON_GPU
    assert os.path.getsize("runs") == 1


@pytest.mark.gpu
@pytest.mark.on("local")
@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_an_illegal_access_on_a_real_gpu_fails_only_its_task(system, warned, library):
    def compute(number):
        if library == "torch":
            import torch

            index = torch.tensor([10**9 if number == 3 else 1], device="cuda")
            return int(torch.full((2,), number, device="cuda")[index].sum())
        import cupy

        if number == 3:
            cupy.RawKernel('extern "C" __global__ void f() { *(int *)8 = 1; }', "f")((1,), (1,), ())
        return int(cupy.full(1, number).sum())

    cluster, client = system.running(1, gpus=1, cores=2)
    wait(arrays := client.submit(by_value(on_gpu)))
    wait(futures := client.map(compute, range(12)), 180)
    assert "cuda" in repr(futures.pop(3).exception()).lower()
    assert client.gather(futures) == [0, 1, 2, *range(4, 12)]
    assert client.submit(by_value(devices_and_sums), arrays).result(90) == ON_GPU
    assert (len(cluster.jobs), bool(warned("CUDA has stopped working"))) == (1, True)
