"""Runs a test function on several gloo ranks."""

import datetime
import functools
import importlib
import multiprocessing
import os
import tempfile

import torch
import torch.distributed as dist

multiprocessing.set_forkserver_preload(["torch._dynamo", "te_overlay", "pytest"])


def on_ranks(count):
    """Each rank starts with a random seed of its own."""

    def decorate(scenario):
        @functools.wraps(scenario)
        def test(**arguments):
            with tempfile.TemporaryDirectory() as folder:
                job = (count, folder, scenario.__module__, scenario.__name__, arguments)
                torch.multiprocessing.start_processes(_run, job, count, start_method="forkserver")

        return test

    return decorate


def _run(rank, count, folder, module, name, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    store, timeout = f"file://{folder}/store", datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", store, timeout, count, rank)
    torch.manual_seed(rank)
    getattr(importlib.import_module(module), name).__wrapped__(**arguments)
    dist.barrier()
    os._exit(0)


def gathered(tensor):
    mine = torch.empty(tensor.shape).copy_(tensor.detach())
    everyones = [torch.empty_like(mine) for _ in range(dist.get_world_size())]
    dist.all_gather(everyones, mine)
    return torch.stack(everyones)


def assert_replicas_agree(tensors):
    for tensor in tensors:
        everyones = gathered(tensor)
        assert (everyones == everyones[0]).all()
