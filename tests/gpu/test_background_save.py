"""A new thread's current device is GPU 0, so the saving thread must make no CUDA call."""

import threading
from unittest import mock

import torch
from pool import on_gpus
from torch import nn

import shardwright as sw


def save_and_record_device_queries(directory):
    model = sw.parallelize(nn.Linear(8, 8).cuda(), torch.ones(4, 8).cuda(), roles={"ranks": "fsdp"})
    expected, thread_names = sw.gather(model.weight).clone(), set()

    def record_thread(function):
        def call(*args, **kwargs):
            thread_names.add(threading.current_thread().name)
            return function(*args, **kwargs)

        return call

    names = ("current_device", "current_stream", "stream", "synchronize")
    spies = {name: record_thread(getattr(torch.cuda, name)) for name in names}
    with mock.patch.multiple(torch.cuda, **spies):
        sw.save_checkpoint(directory, model, background=True).result()
    with torch.no_grad():
        model.weight.zero_()
    sw.load_checkpoint(directory, model)
    assert torch.equal(sw.gather(model.weight), expected)
    return thread_names - {threading.current_thread().name}


def test_saving_thread_uses_no_gpu(tmp_path):
    assert on_gpus(2, save_and_record_device_queries, tmp_path) == [set(), set()]
