"""Random numbers that depend on the step, the op and the shard, and on nothing else."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from shardwright import torch_private
from shardwright.comm.control import SyncPoint
from shardwright.comm.mesh_context import MeshContext
from shardwright.utils.host_rng import HostRng


def draw_seed() -> int:
    """Advances the user's generator by the same amount on every rank."""
    return int(torch.randint(1 << 62, (), device="cpu"))


def mix(*key: int) -> int:
    return hash(key) & (1 << 63) - 1  # the hash of a tuple of ints is the same in every process


def default_generator(device: torch.device) -> torch.Generator:
    if device.type == "cuda":
        return torch.cuda.default_generators[device.index]
    return torch.default_generator


@contextmanager
def seeded(device: torch.device, *key: int) -> Iterator[None]:
    """Seeds the default generators from `key`, and afterwards puts them back as they were."""
    generators = {torch.default_generator, default_generator(device)}
    states = [(generator, generator.get_state()) for generator in generators]
    for generator in generators:
        generator.manual_seed(mix(*key))
    try:
        yield
    finally:
        for generator, state in states:
            generator.set_state(state)


@contextmanager
def first_ranks_generators(mesh_ctx: MeshContext) -> Iterator[None]:
    """For user code that all ranks run on the same tensors. One with a seed of its own keeps it."""
    generators = list(dict.fromkeys([torch.default_generator, default_generator(mesh_ctx.device)]))
    with torch_private.no_modes():
        states, host = [generator.get_state() for generator in generators], HostRng.now()
        digests = [zlib.crc32(b"".join(x.numpy().data for x in states)), host.digest()]
        found = mesh_ctx.control.sync(SyncPoint.DRAW, [*digests, *(-n for n in digests)])
        firsts, first_host = states, host
        if found[:2] != [-n for n in found[2:]]:
            firsts, first_host = mesh_ctx.control.broadcast_object((states, host))
        own = [
            (generator, state, first)
            for generator, state, first in zip(generators, states, firsts, strict=True)
            if first is not state and not torch.equal(state, first)
        ]
    for generator, _, first in own:
        generator.set_state(first)
    if host != first_host:
        first_host.restore()
    try:
        yield
    finally:
        for generator, state, _ in own:
            generator.set_state(state)
        if host != first_host:
            host.restore()
