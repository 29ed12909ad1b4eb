"""Complete plans for one mesh.

The solver adds costs up, so it cannot see overlap or a peak. It is therefore run under a few
weightings, and the proposals are judged by the estimate, which sees both.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from shardwright.planner.cost.op_costs import CostModel
from shardwright.planner.cost.step import StepEstimate
from shardwright.planner.request import Request
from shardwright.planner.solve.problem import Problem
from shardwright.planner.solve.recompute import apply_minimum_savings, choose_policies
from shardwright.planner.space.choices import Choices
from shardwright.planner.space.propagation import Cuts
from shardwright.planner.space.search_graph import SearchGraph
from shardwright.planner.spmd_program import BlockPolicies, build_spmd_program

_HIDDEN = 0.1  # the weight of collectives on parameters, if they mostly hide behind compute
# For a part of the activations, the prices of memory to try, in steps per peak of the quickest
# proposal. The budget plays no part, so that more memory never gives a slower plan.
_MEMORY_PRICES = {1.0: (0.25, 1.0, 4.0, 16.0), 0.05: (16.0, 1e4)}


@dataclass(frozen=True)
class Proposal:
    """A choice for every op and block, with its estimated step time and peak memory."""

    request: Request
    choices: Choices
    estimate: StepEstimate
    policies: BlockPolicies
    seconds: float
    peak: int

    @property
    def fits(self) -> bool:
        return self.peak <= self.request.most_estimated

    @property
    def rank(self) -> tuple[int, float]:
        """Lower is better: first fit, or come nearest to it, and then be quick."""
        return max(self.peak - self.request.most_estimated, 0), self.seconds


def estimate_of(search_graph: SearchGraph, choices: Choices, costs: CostModel) -> StepEstimate:
    spmd = build_spmd_program(search_graph, choices, costs.request, condensed=True)
    return StepEstimate(spmd, search_graph, costs)


def judge(
    choices: Choices, estimate: StepEstimate, policies: BlockPolicies | None = None
) -> Proposal:
    request = estimate.costs.request
    policies = choose_policies(estimate, request) if policies is None else policies
    policies = apply_minimum_savings(policies, estimate, request.minimum_savings)
    return Proposal(
        request, choices, estimate, policies, estimate.seconds(policies), estimate.peak(policies)
    )


def best_on_mesh(
    search_graph: SearchGraph, cuts: Cuts, request: Request, rival: Proposal | None = None
) -> Proposal | None:
    """None if it is clear early on that `rival` is better."""
    problem = Problem(search_graph, cuts, request)
    seen: list[object] = []
    judged: list[Proposal] = []

    def attempt(*weighting: float, among: Sequence[Proposal | None]) -> bool:
        """False if it is slower than one of those that fits."""
        choices = problem.solve(*weighting)
        if choices.strategies not in seen:
            seen.append(choices.strategies)
            estimate = estimate_of(search_graph, choices, problem.costs)
            # Saving memory only adds to this time, and takes longer to work out.
            least = estimate.seconds({})
            if any(one and one.fits and one.seconds < least for one in among):
                return False
            judged.append(judge(choices, estimate))
        return True

    weights = (1.0, _HIDDEN) if request.cluster.overlap else (1.0,)
    for weight in weights:
        attempt(weight, among=[rival])
    if not judged:
        return None
    # Where weights cannot hide after all, the cheaper traffic must not be given up for memory.
    hides = judged[-1].estimate.seconds({}) <= judged[0].estimate.seconds({}) * 1.05
    best = min(judged, key=lambda one: one.rank)
    slowed = request.recompute != "full" and best.seconds > best.estimate.seconds({}) * 1.01
    if slowed or not all(one.fits for one in judged):
        unit = judged[0].estimate.seconds({}) / max(judged[0].estimate.peak({}), 1)
        for activations, prices in _MEMORY_PRICES.items():
            for price in prices:  # a higher one is slower still
                if not attempt(weights[-hides], price * unit, activations, among=[rival, *judged]):
                    break
    return min(judged, key=lambda one: one.rank)


def recipes(
    request: Request, has_experts: bool, repeats_roles: bool
) -> Iterator[tuple[str, Request]]:
    """The usual ways to shard by hand, on the axes that have no role yet.

    One that gives two axes the same role is the same as on a mesh that has them as one.
    """
    free = [
        axis for axis, role in enumerate(request.roles) if role == "auto" and request.mesh[axis] > 1
    ]
    for name, rest, last in (
        ("DDP", "data", []),
        ("FSDP", "fsdp", []),
        ("FSDP with tensor", "fsdp", ["tensor"]),
        ("FSDP with context", "fsdp", ["context"]),
        ("FSDP with context and tensor", "fsdp", ["context", "tensor"]),
        *[("FSDP with experts", "fsdp", ["expert"])] * has_experts,
    ):
        if last and request.has_local_batches:
            continue
        if free and len(last) <= len(free) and (repeats_roles or len(free) <= len(last) + 1):
            roles = dict(zip(free, [rest] * (len(free) - len(last)) + last, strict=True))
            shards = len(last) < len(free) or "expert" in last
            name = name if shards else name.removeprefix("FSDP with ")
            yield (
                name,
                replace(
                    request,
                    roles=tuple(roles.get(a, r) for a, r in enumerate(request.roles)),
                    memory_is_given=True,
                    is_recipe=True,
                ),
            )
