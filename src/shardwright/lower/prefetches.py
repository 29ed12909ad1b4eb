"""Places the gather of each bucket of weights ahead of its use, and so its reduction behind."""

from collections import defaultdict
from collections.abc import Sequence

from shardwright.lower.instructions import Instruction, TableEntry, Variable
from shardwright.planner.spmd_program import Slot
from shardwright.runtime.comm_steps import CommStep
from shardwright.runtime.param_buckets import advance, prefetch
from shardwright.runtime.parameter_group import ParameterSpec


def _hops(steps: Sequence[CommStep]) -> int:
    return sum(step.move.communicates for step in steps)


class Prefetches:
    """Each collective of a bucket runs beside one of the earlier units that have buckets."""

    def __init__(self) -> None:
        self._places = [0]  # in the body, where those units start
        self._before: dict[int, list[Instruction]] = defaultdict(list)
        self._last: Variable | None = None
        self._has_bucket = False  # the current unit

    def add(
        self,
        entry: TableEntry,
        entries: Sequence[ParameterSpec],
        recomputed: bool,
        stored: Sequence[Slot],
    ) -> tuple[Variable, Variable]:
        """The bucket and its token."""
        gathers = max(1, *(_hops(one.redistribution.forward) for one in entries))
        trained = (
            one for one, slot in zip(entries, stored, strict=True) if slot.value.requires_grad
        )
        hops = max([gathers, *(_hops(one.redistribution.backward) for one in trained)])
        first, *later = self._places = self._places[-hops:]  # so buckets start in their order
        bucket, token = Variable(), Variable()
        args = entry, self._last, recomputed, max(len(self._places) - gathers, 0), *stored
        self._before[first].append(Instruction(prefetch, args, [bucket, token], single=False))
        for place in later:
            self._before[place].append(Instruction(advance, (bucket, token), [token := Variable()]))
        self._last, self._has_bucket = bucket, True
        return bucket, token

    def end_unit(self, start: int) -> None:
        self._places += [start] * self._has_bucket
        self._has_bucket = False

    def start_none_before(self, place: int) -> None:
        self._places = [place]

    def merged_into(self, body: Sequence[Instruction]) -> list[Instruction]:
        return [new for place, one in enumerate(body) for new in (*self._before[place], one)]
