"""Divides the scores between some queries and some keys into rectangles that a kernel can take."""

from collections.abc import Iterator, Sequence
from enum import Enum
from typing import NamedTuple

from shardwright.runtime.attention.token_layout import Ranges, count, overlap, with_offsets


class Kind(Enum):
    """Which scores of a tile count."""

    FULL = "full"
    CAUSAL = "causal"  # square, with its diagonal and all below it
    MASKED = "masked"


class Tile(NamedTuple):
    """A rectangle of scores that one kernel call computes."""

    kind: Kind
    rows: range  # local indices of queries
    columns: range  # local indices of keys
    first_key: int = 0  # the position of the first column, for a masked tile

    @property
    def work(self) -> float:
        rows, columns = len(self.rows), len(self.columns)
        return rows * (rows + 1) / 2 if self.kind is Kind.CAUSAL else rows * columns


def shifted(run: range, shift: int) -> range:
    return range(run.start + shift, run.stop + shift)


def full_tiles(queries: Ranges, keys: Ranges) -> list[Tile]:
    tile = Tile(Kind.FULL, range(count(queries)), range(count(keys)))
    return [tile] if tile.work else []


def causal_tiles(queries: Ranges, keys: Ranges) -> list[Tile]:
    if queries == keys and list(queries) == sorted(queries, key=lambda run: run.start):
        return [tile._replace(kind=Kind.CAUSAL) for tile in full_tiles(queries, keys)]
    tiles = []
    for rows, row_shift in with_offsets(queries):
        for columns, column_shift in with_offsets(keys):
            both = overlap(rows, columns)
            for kind, some_rows, some_columns in (
                (Kind.FULL, rows, range(columns.start, min(columns.stop, rows.start))),
                (Kind.CAUSAL, both, both),
                (Kind.FULL, range(both.stop, rows.stop), both),
            ):
                if some_rows and some_columns:
                    local = shifted(some_rows, row_shift), shifted(some_columns, column_shift)
                    tiles.append(Tile(kind, *local))
    return joined(tiles)


def joined(tiles: Sequence[Tile]) -> list[Tile]:
    """Full tiles that make a rectangle together become one, and so one call of the kernel."""
    result: list[Tile] = []
    for tile in tiles:
        while result and tile.kind is result[-1].kind is Kind.FULL:
            last = result[-1]
            if last.rows == tile.rows and last.columns.stop == tile.columns.start:
                tile = tile._replace(columns=range(last.columns.start, tile.columns.stop))
            elif last.columns == tile.columns and last.rows.stop == tile.rows.start:
                tile = tile._replace(rows=range(last.rows.start, tile.rows.stop))
            else:
                break
            result.pop()
        result.append(tile)
    return result


def subdivide(tile: Tile, side: int) -> Iterator[Tile]:
    """For a kernel that holds all its scores at once."""
    for top in range(0, len(tile.rows), side):
        for left in range(0, top + 1 if tile.kind is Kind.CAUSAL else len(tile.columns), side):
            kind = Kind.FULL if tile.kind is Kind.CAUSAL and left < top else tile.kind
            rows, columns = tile.rows[top : top + side], tile.columns[left : left + side]
            yield Tile(kind, rows, columns, tile.first_key + left)
