"""Checks, at each call, that all ranks are about to run the same program on the same batch."""

from torch import Tensor, nn

from shardwright.comm.checksums import DeviceChecksums, checksum
from shardwright.comm.control import ControlGroup, SyncPoint
from shardwright.compiler.compiler import Compiler
from shardwright.errors import ShardingError
from shardwright.model.as_written import AsWritten
from shardwright.model.call import Call
from shardwright.model.compiled_forward import CompiledForward
from shardwright.params.shard import named_parameters
from shardwright.runtime.rng import mix

Program = CompiledForward | AsWritten
_SAME_BATCH = (
    "A plain tensor is the whole batch and must be the same on every rank, which then takes its "
    "own part. To load only that part, use shardwright.data_shard and shardwright.join_batch."
)


def compare_digests(
    control: ControlGroup,
    call: Call,
    program: Program,
    changed: list[Tensor],
    seed: int,
    compiler: Compiler | None,
) -> int | None:
    """The first rank's seed if all ranks are about to do the same, in one small exchange.

    `changed` has the model's plain tensors that ranks have not yet compared.
    """
    if len(control.members) == 1:
        return seed
    # Where values decide sizes, different batches would meet in a collective and hang.
    values = call.checksums(wait_for_device=program.sizes_depend_on_values)
    values += [checksum(x, True) for x in changed]
    digest = mix(program.digest, compiler is None, *map(hash, call.shapes), *values)
    numbers = [0, digest, -digest, seed * control.is_first]
    lacks_program, highest, lowest, seed = control.sync(SyncPoint.CALL, numbers)
    return None if lacks_program or highest != -lowest else seed


def ask_for_slow_path(control: ControlGroup) -> None:
    """Takes this rank's part in the others' `compare_digests`."""
    control.sync(SyncPoint.CALL, [1, 0, 0, 0])


def compare_gpu_inputs(
    control: ControlGroup, call: Call, compiled: CompiledForward, sums: DeviceChecksums | None
) -> None:
    """After forward is queued, and before it has changed or returned anything."""
    if sums is not None:
        digest = mix(*sums.read())
        _, highest, lowest, _ = control.sync(SyncPoint.INPUTS, [0, digest, -digest, 0])
        if highest != -lowest:
            require_same_batch(control, call, compiled)


def require_same_batch(control: ControlGroup, call: Call, program: Program) -> None:
    names = [f"the values of {name!r} (as a checksum)" for name in program.input_names(call)]
    control.require_same(dict(zip(names, call.checksums(True), strict=True)), _SAME_BATCH)


def require_same(control: ControlGroup, model: nn.Module, call: Call, program: Program) -> None:
    """Slow, but its error says in what the ranks differ."""
    facts = call.facts(program.input_names(call))
    facts["training mode"] = model.training
    facts |= {
        f"'{n}'": (list(p.shape), str(p.dtype), p.requires_grad) for n, p in named_parameters(model)
    }
    facts |= {f"'{n}'": (list(b.shape), str(b.dtype)) for n, b in model.named_buffers()}
    control.require_same(
        facts,
        "Every rank must call the model in the same way. They must also build the same model.",
    )
    if not call.is_example:  # whose values may be any
        require_same_batch(control, call, program)
    advice = "Forward must not depend on the rank, nor may options and arguments."
    control.require_same(
        {"the ops that they would run or the tensors that those read": program.digest}, advice
    )
    own = program.captured.replica_digests if isinstance(program, CompiledForward) else {}
    firsts: dict[str, int] = {}
    for digests in control.gather(own):
        for what, digest in digests.items():
            if firsts.setdefault(what, digest) != digest:
                raise ShardingError(
                    f"Ranks differ in {what}: it depends on the rank. Say Shard(dim) or "
                    "Partial(), or reduce or gather it."
                )
