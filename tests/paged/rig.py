"""A pool small enough to fill, KV that depends on the whole prefix, and checks of both."""

import numpy as np
import torch

from kvflash.paged import PagePool, Step
from kvflash.paged.layout import Layout, Plane
from kvflash.paged.pool import pages_of

LAYERS, HEADS, GROUP, CHANNELS, SIZE = 2, 2, 2, 8, 4
BLOCK_BYTES = LAYERS * HEADS * 2 * SIZE * CHANNELS * 4
_RATES = torch.rand(
    LAYERS, HEADS * (2 + GROUP), 1, CHANNELS, generator=torch.Generator().manual_seed(0)
)


def make_pool(blocks, store=None, device="cpu", codec=None, **options):
    layout = Layout(
        (Plane(HEADS, CHANNELS, torch.float32),) * 2 * LAYERS, SIZE, device, codec=codec
    )
    return PagePool(
        layout, layout.namespace("rig"), store, capacity=blocks * BLOCK_BYTES, **options
    )


def project(tokens, lossy=False):
    """Queries, keys and values, each `[layer, head, token, channel]`."""
    digests = [0]
    for token in tokens:
        digests.append((digests[-1] * 131 + token + 1) % 1_000_003)
    angles = torch.tensor(digests[1:], dtype=torch.float64)[:, None] * _RATES + lossy
    return angles.sin().float().split([HEADS * GROUP, HEADS, HEADS], 1)


def run(sequences, token_ids):
    """One step. Gives each sequence's attention, `[layer, query head, token, channel]`."""
    parts = [
        [part[:, :, s.tokens :] for part in project(s.token_ids + list(new), s.chain is None)]
        for s, new in zip(sequences, token_ids, strict=True)
    ]
    device = sequences[0].pool.layout.device
    packed = [torch.cat(each, 2).to(device) for each in zip(*parts, strict=True)]
    with Step(sequences, token_ids) as step:
        outputs = [step.attend(n, *(part[n] for part in packed)) for n in range(LAYERS)]
    return torch.stack(outputs).cpu().split([len(new) for new in token_ids], 2)


def fill(pool, tokens):
    sequence = pool.open(tokens)
    run([sequence], [list(tokens)[sequence.tokens :]])
    return sequence


def contents(sequence):
    """For each layer and head, its keys beside its values: `[slot, 2 * channel]`."""
    pool = sequence.pool
    both = torch.cat([pool.read(half, pool.on_device(sequence.table)) for half in (0, 1)], 3).cpu()
    return [both[n][: sequence.lengths[n]] for n in np.ndindex(LAYERS, HEADS)]


def exact(tokens, lossy=False):
    return list(torch.cat(project(tokens, lossy)[1:], 3).flatten(0, 1))


def assert_holds(sequence, expected):
    for held, wanted in zip(contents(sequence), expected, strict=True):
        assert torch.equal(held, wanted)


def assert_no_page_leaks(pool, sequences):
    """Every page is free, findable or referred to, and the books say which."""
    allocator = pool.allocator
    references = np.zeros_like(allocator.references)
    for sequence in sequences:
        assert ((sequence.table >= 0).sum(2) == -(-sequence.lengths // SIZE)).all()
        np.add.at(references, pages_of(sequence.table), 1)
    assert (allocator.references == references).all()
    findable = [page for block in allocator.blocks.values() for page in block.pages.flat]
    assert sorted(findable) == np.flatnonzero(allocator.findable).tolist()
    free = np.flatnonzero((references == 0) & ~allocator.findable)
    assert sorted(allocator._free[: allocator.free_pages]) == free.tolist()
    assert pool.stats().held_bytes == np.count_nonzero(references) * pool.page_bytes
    assert not any(half[-1].any() for half in pool.kv)
