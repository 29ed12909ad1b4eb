"""Chooses what each repeated block keeps for backward, under a memory budget."""

from bisect import bisect_left
from collections.abc import Callable

import torch

from shardwright.ir.graph import Scope
from shardwright.planner.cost.step import StepEstimate
from shardwright.planner.request import MemorySavings, Request
from shardwright.planner.spmd_program import BlockPolicies, BlockPolicy
from shardwright.utils.trees import leaves


def fewest(most: int, fits: Callable[[int], bool], start: int = 0) -> int:
    return min(bisect_left(range(most + 1), True, start, key=fits), most)


def apply_minimum_savings(
    policies: BlockPolicies, estimate: StepEstimate, minimum: MemorySavings
) -> BlockPolicies:
    updated = dict(policies)
    for block in filter(None, (block for _, block in estimate.sequence)):
        policy = policies.get(block, BlockPolicy.KEEP)
        if block.name in minimum.recomputed_blocks:
            updated[block] = BlockPolicy.RECOMPUTE
        elif block.name in minimum.resharded_blocks and policy is not BlockPolicy.RECOMPUTE:
            updated[block] = BlockPolicy.partly(True, policy.recomputes_cheap)
    return updated


def choose_policies(estimate: StepEstimate, request: Request) -> BlockPolicies:
    """The quickest choice that fits, or else the smallest.

    Early blocks give way first: they hold their memory the longest, and the peak comes when the
    last block's backward starts.
    """
    segments = {block: segment for segment, block in estimate.sequence if block}
    gathering = [b for b, s in segments.items() if estimate.footprint(s, BlockPolicy.KEEP).weights]
    # A draw from the user's own generator would not come out the same again.
    repeatable = [
        block
        for block, segment in segments.items()
        if request.recompute != "none"
        and not any(
            isinstance(x, torch.Generator)
            for step in segment.steps
            if step.node.random
            for x in leaves((step.node.args, step.node.kwargs))
        )
    ]

    def choice(regathered: int, recomputed: int, cheap: int = 0) -> BlockPolicies:
        """`cheap` counts the blocks after the recomputed ones."""
        resharded, partly = set(gathering[:regathered]), set(repeatable[: recomputed + cheap])
        found: dict[Scope | None, BlockPolicy] = {
            block: BlockPolicy.partly(block in resharded, block in partly)
            for block in resharded | partly
        }
        return found | dict.fromkeys(repeatable[:recomputed], BlockPolicy.RECOMPUTE)

    least = len(repeatable) if request.recompute == "full" else 0
    if request.is_nested:
        return choice(len(gathering), least)
    budget = request.most_estimated
    # Those roles are asked for to save memory, so weights are kept only where that costs none.
    saves_memory = {"fsdp", "expert"} & set(request.roles) and not request.memory_is_given
    if saves_memory and (resharded := estimate.peak(choice(len(gathering), least))) <= budget:
        count = fewest(len(gathering), lambda n: estimate.peak(choice(n, least)) <= resharded)
        return choice(count, least)

    def fits(regathered: int, recomputed: int, cheap: int = 0) -> bool:
        return estimate.peak(choice(regathered, recomputed, cheap)) <= budget

    def leanest(regathered: int, cheap: int) -> BlockPolicies:
        """With at most so many. Whole blocks are recomputed last of all."""
        recomputed = fewest(len(repeatable), lambda n: fits(regathered, n, cheap), least)
        cheap = fewest(cheap, lambda n: fits(regathered, recomputed, n))
        return choice(fewest(regathered, lambda n: fits(n, recomputed, cheap)), recomputed, cheap)

    if fits(0, least):
        return choice(0, least)
    options = [leanest(n, cheap) for cheap in (0, len(repeatable)) for n in (len(gathering), 0)]
    return min(options, key=lambda one: (max(estimate.peak(one), budget), estimate.seconds(one)))
