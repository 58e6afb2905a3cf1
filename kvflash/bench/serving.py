"""The serving loop of the recovery benchmark: continuous batching on a page pool."""

import time
from dataclasses import dataclass, field

import torch

from kvflash.adapters.transformers import PagedModel
from kvflash.bench.isolation import Tick
from kvflash.bench.recovery_report import Served
from kvflash.paged import PagedSequence, Request, order_requests
from kvflash.paged.order import Tier


@dataclass(eq=False)
class _Conversation:
    prompt: list[int]
    request: Request
    answer: list[int] = field(default_factory=list)
    cached_tokens: int = 0
    restore_s: float = 0.0
    ttft_s: float = 0.0


def first_token(paged: PagedModel, sequence: PagedSequence, prompt: list[int]) -> int:
    """Prefills the uncached rest of the prompt, and returns the first new token."""
    # Rounding depends on where prefill is split. To get the same tokens in every mode, always
    # split after the last block that a hit could restore.
    split = (len(prompt) - 1) // paged.pool.block_tokens * paged.pool.block_tokens
    if sequence.tokens < split:
        paged.step([sequence], [prompt[sequence.tokens : split]])
    return _greedy(paged.step([sequence], [prompt[split:]]))[0]


def serve(
    paged: PagedModel,
    stored: Tier,
    prompts: list[list[int]],
    new_tokens: int,
    tick: Tick,
) -> Served:
    """Gives exactly `new_tokens` greedy tokens to prompts that all arrive now.

    Calls `tick` at each prompt's first token and at its last.
    """
    arrival, pool = time.perf_counter(), paged.pool
    total_blocks = pool.available_blocks
    conversations = [_arrive(paged, prompt, new_tokens, arrival) for prompt in prompts]
    waiting, running = conversations.copy(), dict[_Conversation, PagedSequence]()
    while waiting or running:
        order = order_requests(
            [conversation.request for conversation in waiting],
            total_blocks=total_blocks,
            free_blocks=total_blocks - _claimed_blocks([c.request for c in running]),
            running=[conversation.request for conversation in running],
            pooled=pool,
            stored=stored,
            now_s=time.perf_counter(),
        )
        for conversation in [waiting[place] for place in order.admitted]:
            waiting.remove(conversation)
            running[conversation] = _start(paged, conversation)
            tick()
        for conversation in _decode_until_one_ends(paged, running, new_tokens):
            running.pop(conversation).close()
            tick()
    return Served(
        [conversation.ttft_s for conversation in conversations],
        time.perf_counter() - arrival,
        [conversation.answer for conversation in conversations],
        sum(conversation.cached_tokens for conversation in conversations),
        sum(conversation.restore_s for conversation in conversations),
    )


def _claimed_blocks(running: list[Request]) -> int:
    """A shared prefix counts once."""
    shared = {key for request in running for key in request.keys}
    return len(shared) + sum(request.blocks - len(request.keys) for request in running)


def _arrive(paged: PagedModel, prompt: list[int], new_tokens: int, now_s: float) -> _Conversation:
    # The last new token is never fed to the model, so it has no KV.
    blocks = -(-(len(prompt) + new_tokens - 1) // paged.pool.block_tokens)
    return _Conversation(prompt, Request(paged.pool.namespace.keys(prompt[:-1]), blocks, now_s))


def _start(paged: PagedModel, conversation: _Conversation) -> PagedSequence:
    started = time.perf_counter()
    sequence = paged.open(conversation.prompt)
    conversation.cached_tokens = sequence.tokens
    conversation.restore_s = time.perf_counter() - started if sequence.tokens else 0.0
    conversation.answer.append(first_token(paged, sequence, conversation.prompt))
    conversation.ttft_s = time.perf_counter() - conversation.request.arrived_s
    return sequence


def _decode_until_one_ends(
    paged: PagedModel, running: dict[_Conversation, PagedSequence], new_tokens: int
) -> list[_Conversation]:
    while not (ended := [c for c in running if len(c.answer) == new_tokens]):
        logits = paged.step(running.values(), [c.answer[-1:] for c in running])
        for conversation, token in zip(running, _greedy(logits), strict=True):
            conversation.answer.append(token)
    return ended


def _greedy(logits: torch.Tensor) -> list[int]:
    return logits.argmax(-1).tolist()
