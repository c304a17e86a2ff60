"""How much of a group one program takes. It follows from shapes alone, so that sums keep their order."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from kestrel.cuda.schedule import Group, chunks, power_of_two
from kestrel.cuda.work import PROCESSORS
from kestrel.graph import shapes

WARP, WARPS = 32, 4  # threads in a warp; and warps in a program, as many as Hopper's tensor cores take together
LEAST_DOT = 16  # rows or columns in a tensor core's tile
TALLEST = 128  # rows in a narrow block with products
LIVE_REGISTERS = 128  # of a thread's 255 for a narrow group's values; operands and addresses take the rest
PLAIN_TILE = 1024  # results for a program with no product: two 16-byte loads for each thread
LOOPED_TILE, FOLDED_TILE = 64, 4096  # for a fold that reads memory: its results, and the terms that it loads at a time
PRODUCT_TILES = ((128, 128), (128, 64), (64, 64), (32, 64), (32, 32), (16, 32))  # larger ones reuse more of their loads


class Block(NamedTuple):
    rows: int
    cols: int  # of a wide group; for a narrow one, of its largest tile
    warps: int

    def depth(self, half: bool) -> int:
        """What a product loads at a time: 128 bytes of each row."""
        return 64 if half else 32

    def folded(self, cols: int, depth: int) -> int:
        """The same for a fold."""
        return min(power_of_two(depth), max(1, FOLDED_TILE // (self.rows * cols)))


def _most_live(group: Group) -> int:
    """The most columns that are in registers at once."""
    last = {maker: work for (work, _), maker in group.held.items()}
    changes = dict.fromkeys(group.works, 0)
    freed = dict.fromkeys(group.works, 0)
    for work in group.works:
        changes[work] = sum(size for _, size in chunks(work.cols))
        freed[last.get(work, work)] += changes[work]
    # An elementwise result takes its operand's place, but a product needs both.
    after = itertools.accumulate(changes[work] - freed[work] for work in group.works)
    return max(
        max(live + freed[work] * bool(work.depth), changes[work]) for live, work in zip(after, group.works, strict=True)
    )


def _floor(number: int) -> int:
    return 1 << max(number.bit_length() - 1, 0)


def _narrow_block(group: Group, count: int) -> Block:
    cols = max(size for work in group.works for _, size in chunks(work.cols))
    room = _floor(LIVE_REGISTERS * WARP * WARPS // _most_live(group))
    spread = _floor(count // PROCESSORS)
    if group.dots:
        return Block(max(LEAST_DOT, min(TALLEST, spread, room)), cols, WARPS if room >= LEAST_DOT else 2 * WARPS)
    loops = any(work.depth and (work, 0) not in group.held for work in group.works)
    least, most = (1, LOOPED_TILE // cols) if loops else (WARP * WARPS // cols, PLAIN_TILE // cols)
    return Block(min(max(spread, least), most, room, power_of_two(count)), cols, WARPS)


def _wide_block(group: Group, count: int, width: int) -> Block:
    tallest, widest = power_of_two(count), power_of_two(width)
    if not group.dots:
        tile = LOOPED_TILE if any(work.depth for work in group.works) else PLAIN_TILE
        cols = min(widest, max(tile // tallest, min(tile, 128)))
        return Block(min(tallest, tile // cols), cols, WARPS)
    parts = group.works[0].parts
    enough = PROCESSORS // 2 if parts > 1 else PROCESSORS * 3 // 4  # a weight's gradient shares its launch with others
    for height, cols in PRODUCT_TILES:
        height, cols = max(LEAST_DOT, min(height, tallest)), max(LEAST_DOT, min(cols, widest))
        if -(-count // height) * -(-width // cols) * parts >= enough:
            break
    return Block(height, cols, 2 * WARPS if height * cols > 64 * 64 else WARPS)


def block_of(group: Group, rows: int) -> Block:
    count = shapes.length(group.rows, rows)
    return _wide_block(group, count, group.width) if group.width else _narrow_block(group, count)


def blocks_across(group: Group, block: Block) -> int:
    return -(-group.width // block.cols) if group.width else 1


def program_count(group: Group, block: Block, rows: int) -> int:
    return -(-shapes.length(group.rows, rows) // block.rows) * blocks_across(group, block) * group.works[0].parts
