"""Runs some steps of a program, lowered for what is known of each call."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache

from torch import Tensor, fx

from shardwright import torch_private
from shardwright.compiler.compiler import Compiler
from shardwright.layout.placements import bind, leaves_a_rank_empty
from shardwright.layout.sizes import Size, depends_on_data, substitute
from shardwright.lower.compute_steps import has_open_split
from shardwright.lower.fx_modules import Assembler
from shardwright.lower.instructions import LIVE, SEED, SYMBOLS, Name, Symbols
from shardwright.lower.lowering import Lowering, LoweringRequest, Variant
from shardwright.lower.profiling import with_module_names
from shardwright.planner.spmd_program import SpmdProgram
from shardwright.runtime.live.packing import LiveRows

_SHAPES_KEPT = 32
_Bound = tuple[tuple[Size, int], ...]


class VariantChooser:
    """Gives the same answer on all ranks, and for all chunks of one program."""

    def __init__(self, spmd: SpmdProgram) -> None:
        self._mesh, slots = spmd.mesh, [s for x in spmd.steps for s in (*x.operands, *x.results)]
        distinct = {(slot.layout, slot.value.shape): slot for slot in slots}
        self._open = [
            key
            for key, slot in distinct.items()
            if has_open_split(slot) and not any(map(depends_on_data, key[1]))
        ]
        live = (s for x in spmd.steps if x.node.live for s in (*x.operands, *x.results))
        fixed = {(slot.layout, slot.value.shape) for slot in live}.difference(self._open)
        self._may_pack = not any(leaves_a_rank_empty(*key, self._mesh) for key in fixed)
        self._is_filled = lru_cache(_SHAPES_KEPT)(self._find_if_filled)

    def _find_if_filled(self, bound: _Bound) -> bool:
        symbols = dict(bound)
        return not any(
            leaves_a_rank_empty(
                bind(layout, symbols), tuple(substitute(n, symbols) for n in shape), self._mesh
            )
            for layout, shape in self._open
        )

    def __call__(
        self, symbols: Symbols, live: LiveRows | None, compiler: Compiler | None
    ) -> Variant:
        is_filled = self._is_filled(tuple(symbols.items()))
        skipping = live.skipping if live and is_filled and self._may_pack else None
        return Variant(is_filled, skipping, compiler)


class Lowered:
    """Makes each variant when a call first needs it. `finish` may edit its instructions."""

    def __init__(
        self,
        request: LoweringRequest,
        choose: VariantChooser,
        finish: Callable[[Lowering], None] = lambda _: None,
    ) -> None:
        @cache
        def lowering(variant: Variant) -> Lowering:
            finish(made := Lowering(request, variant))
            return made

        @cache
        def module(variant: Variant, for_profiler: bool) -> fx.GraphModule:
            made = lowering(variant)
            inputs: list[Name] = [SYMBOLS, SEED, LIVE, *request.spmd.sources]
            body = [*made.seeds, *made.body]
            body = with_module_names(body) if for_profiler else body
            return Assembler(made.table).assemble(body, inputs, made.finals)

        @lru_cache(_SHAPES_KEPT)
        def table(variant: Variant, _: fx.GraphModule, bound: _Bound) -> list[object]:
            """One for each module, since assembling adds entries."""
            return lowering(variant).table.build(dict(bound))

        self._choose, self._lowering, self._module, self._table = choose, lowering, module, table

    @property
    def instructions(self) -> Lowering:
        """The eager variant, for a batch without padding."""
        return self._lowering(Variant())

    @property
    def module(self) -> fx.GraphModule:
        return self._module(Variant(), False)

    def __call__(
        self,
        sources: Sequence[Tensor],
        symbols: Symbols,
        seed: int,
        compiler: Compiler | None,
        live: LiveRows | None,
    ) -> Sequence[Tensor]:
        variant = self._choose(symbols, live, compiler)
        module = self._module(variant, torch_private.is_profiling())
        table = self._table(variant, module, tuple(symbols.items()))
        return module.forward(table, symbols, seed, live, *sources)
