"""Ranks that do not make the same calls get an error or a message, and never another's data."""

import logging
import time
from contextlib import suppress
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from fresh_ranks import on_fresh_ranks, torchrun
from parity import Around, small_batch, split_as, step_both, twins
from pool import on_ranks

import shardwright as sw
from shardwright.comm import watchdog
from shardwright.comm.groups import Group

FSDP = split_as(dp=(2, "fsdp"))


def mlp():
    return Around(lambda m, h: h.tanh())


@pytest.mark.parametrize("alone", ["backward", "gather", "save"])
def test_a_call_on_one_rank_alone_is_an_error_on_all(alone, tmp_path):
    def run():
        model, twin = twins(mlp, batch := small_batch(), **FSDP)
        calls = {
            "backward": model(**batch).sum().backward,
            "gather": lambda: sw.gather(model.first.weight),
            "save": lambda: sw.save_checkpoint(tmp_path, model),
        }
        with pytest.raises(sw.ShardingError, match="rank 1 is calling the model"):
            model(**batch) if dist.get_rank() else calls[alone]()
        step_both(model, twin, batch)

    on_ranks(2, run)


def test_a_rank_that_waits_says_for_whom():
    def run():
        model, _ = twins(mlp, small_batch(), **FSDP)
        with (
            mock.patch.object(watchdog, "PATIENCE_SECONDS", 0.5),
            mock.patch.object(logging.getLogger(watchdog.__name__), "warning") as warning,
        ):
            if dist.get_rank():
                time.sleep(4)
            sw.gather(model.first.weight)
        return [call.args[0] % call.args[1:] for call in warning.call_args_list]

    (message,), none = on_ranks(2, run)
    assert "Rank 0 is reading a sharded tensor" in message and "for rank 1" in message and not none


@pytest.mark.parametrize("messages", [(2, 2), (3, 4), (5, 8), (1, 99)], ids=str)
def test_a_save_after_an_interrupt_is_whole_or_refused(messages, tmp_path):
    def run():
        torch.manual_seed(0)
        model, twin = twins(mlp, batch := small_batch(), **FSDP)
        step_both(model, twin, batch)
        exchange, left = Group.exchange, iter(range(messages[dist.get_rank()]))

        def interrupted(*args):
            if next(left, None) is None:
                raise KeyboardInterrupt
            return exchange(*args)

        with (
            mock.patch("shardwright.comm.control._SECONDS_AFTER_FAILURE", 2.0),
            suppress(sw.ShardingError),
        ):
            with (
                suppress(KeyboardInterrupt, RuntimeError),
                mock.patch.object(Group, "exchange", interrupted),
            ):
                for _ in range(3):
                    model(**batch).sum().backward()
            sw.save_checkpoint(tmp_path, model)
            return sw.gather(model.first.weight).tolist()

    saved = on_fresh_ranks(run, [torchrun(r, 2) | {"CUDA_VISIBLE_DEVICES": ""} for r in range(2)])
    assert (tmp_path / "latest.json").exists() == all(saved) == any(saved)
    if all(saved):
        sw.load_checkpoint(tmp_path, model := mlp())
        assert model.first.weight.tolist() == saved[0]
