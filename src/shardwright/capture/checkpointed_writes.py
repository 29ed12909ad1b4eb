"""Writes to buffers inside `checkpoint`, which torch repeats when it recomputes the function.

A graph writes once, at its end. So such a checkpoint runs in the eager fallback, where torch itself
recomputes it, and calls the programs of its submodules again.
"""

import torch

from shardwright import torch_private
from shardwright.capture.failures import Uncapturable
from shardwright.capture.recorder import Recorder


def classify_state_writes(recorder: Recorder) -> set[bool]:
    """Returns, for each write to the model's tensors, whether recomputing forward would repeat it.

    Recomputation stops at the last op that saves a tensor. Raises `Uncapturable` for a write inside
    a checkpoint, and for a forward inside a checkpoint that has writes on both sides of that op.
    """
    names = {id(memory): node.source.name for node, memory in recorder.sources if node.source.read}
    writes = [write for write in recorder.writes if id(write[0]) in names]
    if not writes or not torch.is_grad_enabled():
        return set()
    for memory, _, scopes in writes:
        if checkpoint := next((scope for scope in scopes if scope.checkpoint), None):
            cause = f"It writes to {names[id(memory)]!r} inside a checkpoint."
            if not recorder.values.assumed.is_estimate:
                failure = Uncapturable(cause)
                failure.module = scopes[-1].name
                raise failure
            recorder.as_written.setdefault(checkpoint.name, cause)
    saving = (index for index, node in enumerate(recorder.nodes) if any(node.saved))
    skipped = set(recorder.nodes[max(saving, default=-1) + 1 :])
    is_repeated = {node not in skipped for _, node, _ in writes}
    if len(is_repeated) > 1 and torch_private.saved_tensors_are_hooked():
        recorder.give_up("Recomputation would repeat only some of its writes to buffers.")
    return is_repeated
