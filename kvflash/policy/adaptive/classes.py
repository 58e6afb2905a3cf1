"""The classes of blocks. A class is a flat index into an array of kind, row and column."""

import enum

ROWS = 5
COLUMNS = 8


class Kind(enum.IntEnum):
    ORDINARY = 0
    SHARED = 1
    TIP = 2
    ABANDONED = 3
    READ = 4


SHAPE = (len(Kind), ROWS, COLUMNS)


def _number(kind: Kind, row: int, column: int) -> int:
    return (kind * ROWS + min(row, ROWS - 1)) * COLUMNS + min(column, COLUMNS - 1)


def ordinary(turn: int, new_blocks: int) -> int:
    """Blocks of one conversation."""
    return _number(Kind.ORDINARY, turn.bit_length(), new_blocks.bit_length())


def shared(turn: int, uses: int) -> int:
    """Blocks that were used more often than their conversation's turns explain."""
    return _number(Kind.SHARED, turn.bit_length(), (uses - turn - 1).bit_length())


def tip(turn: int, new_blocks: int) -> int:
    """A chain's last block, which the next turn replaces if the prompt ended inside it."""
    return _number(Kind.TIP, turn.bit_length(), new_blocks.bit_length())


def abandoned(kept_blocks: int, length: int) -> int:
    """The rest of a chain of this length, after a later request kept only its head."""
    return _number(
        Kind.ABANDONED, 0 if kept_blocks == length - 1 else 1 + (2 * kept_blocks >= length), 0
    )


def read(uses: int) -> int:
    """Blocks of a request that has not put its chain yet, and perhaps never will."""
    return _number(Kind.READ, 0, uses.bit_length())


UNCHAINED = _number(Kind.ORDINARY, 0, 0)
"""Blocks that came without a chain. No others land here, as a first turn has new blocks."""
