"""Gives each section of a fused projection its own `linear`."""

from collections.abc import Sequence

import torch

from shardwright.ir.graph import Graph, Node, Value

aten = torch.ops.aten


def separate_unequal_sections(graph: Graph) -> None:
    """Turns a `linear` whose result is only read in unequal sections into one per section.

    Fused queries, keys and values with fewer KV heads are no product of factors, so no single
    split of the fused result gives each rank whole heads of all three.
    """
    consumers = graph.consumers()
    finals = set(graph.final_values())
    replacements: dict[Node, list[Node]] = {}
    sections: dict[Value, Value] = {}
    for node in graph.nodes:
        if node.op is not aten.linear.default or len(node.operands[1].shape) != 2:
            continue
        result = node.results[0]
        spans = None if result in finals else tiling(result, consumers[result])
        if not spans:
            continue
        x, *weights = node.operands
        sizes = [stop - start for start, stop in spans.values()]
        cuts = [
            Node(
                aten.split_with_sizes.default,
                (weight, sizes, 0),
                {},
                [weight.like((size, *weight.shape[1:])) for size in sizes],
                node.scope,
                single=False,
                view=True,
            )
            for weight in weights
        ]
        replacements[node] = list(cuts)
        for index, section in enumerate(spans):
            args = (x, *(cut.results[index] for cut in cuts))
            sections[section] = section.like()
            replacements[node].append(
                Node(
                    node.op,
                    args,
                    {},
                    [sections[section]],
                    node.scope,
                    saved=node.saved,
                    annotations=node.annotations,
                )
            )
    graph.nodes = [new for node in graph.nodes for new in replacements.get(node, [node])]
    graph.nodes = [node for node in graph.nodes if sections.keys().isdisjoint(node.results)]
    graph.replace(sections)


def tiling(value: Value, users: Sequence[Node]) -> dict[Value, tuple[int, int]] | None:
    """The results of `users` and their spans, in order, if they tile the last dim of `value`."""
    last, width = len(value.shape) - 1, value.shape[-1]
    spans = {}
    for user in users:
        if user.op not in (aten.slice.Tensor, aten.split_with_sizes.default):
            return None
        named = user.named()
        start = named.get("start") or 0
        sizes = [result.shape[-1] for result in user.results]
        if named["dim"] % (last + 1) != last or named.get("step", 1) != 1:
            return None
        if any(type(n) is not int for n in (start, width, *sizes)):
            return None
        start = start + width if start < 0 else start
        for result, size in zip(user.results, sizes, strict=True):
            spans[result], start = (start, start + size), start + size
    ordered = sorted(spans.values())
    if [0, *(stop for _, stop in ordered)] != [*(start for start, _ in ordered), width]:
        return None
    if len(spans) < 2 or (len({b - a for a, b in ordered}) == 1 and len(users) == 1):
        return None  # one split into equal parts is a factor, which rules know
    return dict(sorted(spans.items(), key=lambda item: item[1]))
