"""How much to load and to store while the drive is behind, from SGLang's queues and steps."""

import itertools
import logging
import time
from collections.abc import Iterable
from typing import Any

from kvflash.adapters.backend.balance import Loads, Outlook, room_to_store
from kvflash.core.cost import Cost

logger = logging.getLogger("kvflash")

# So much of a queue tells enough, and a look at all of a long one would take time.
_MAX_REQUESTS_SEEN = 64
# A loaded page must outlast the prompts before it in host memory, which also holds the GPU's pages.
_MAX_SHARE_AHEAD = 0.5


class Pace:
    """The hooks of `updates` give it the controller and the steps. Any thread may call."""

    def __init__(self) -> None:
        self.controller: Any = None
        self.loads = Loads()
        """In pages of the main pool."""
        self.gpu_cost = Cost()
        """Of a token of a prompt."""
        self.request: object = None
        """The handle of the request that the lookup thread is asking about."""
        self._waiting_tokens = 0
        """What is left to compute of the prompts that wait for no load."""
        self._tokens_ahead: dict[object, int] = {None: 0}
        """Of the prompts that are queued before each request. None stands for a new one."""
        self._stepped_at = 0.0
        self._sees_steps = True

    def note_step(self, scheduler: Any, batch: Any) -> None:
        """Only the scheduler's thread may call, when a batch has ended."""
        if not self._sees_steps:
            return
        try:
            self._time_step(scheduler, batch)
            self._note_queue(scheduler)
        except (AttributeError, TypeError) as error:
            self._sees_steps, self.gpu_cost = False, Cost()
            logger.warning("kvflash: cannot time SGLang's steps (%s), so every hit loads", error)

    def pages_to_load(self, hits: int, pages: int) -> int:
        """The first `hits` of a prompt's next `pages` are on flash."""
        controller, ahead = self.controller, self._tokens_ahead
        token_s, times_s = self.gpu_cost.unit_s, self.loads.times_s()
        if not (hits and token_s and times_s):
            return hits
        is_early = (
            ahead.get(self.request, ahead[None]) > controller.mem_pool_host.size * _MAX_SHARE_AHEAD
        )
        if is_early and controller.host_memory_mode == "cache":  # The other mode evicts no load.
            return 0  # SGLang asks again while the request waits.
        page_s, queue_s = times_s
        queued = _pages_in(controller.prefetch_hit_queue, controller.prefetch_buffer)
        outlook = Outlook(
            queue_s=queue_s + queued * page_s,
            load_s=hits * page_s,
            recompute_s=hits * controller.page_size * token_s,
            rest_s=(pages - hits) * controller.page_size * token_s,
            other_work_s=self._waiting_tokens * token_s,
            drive_is_behind=self.loads.are_behind(),
        )
        return round(hits * outlook.share_to_load())

    def pages_to_store(self, pages: int, heads_hit: bool) -> int:
        """Of the oldest write. SGLang frees host memory only in the order of its writes."""
        if (controller := self.controller) is None:
            return pages
        buffer = controller.mem_pool_host.size // controller.page_size
        return room_to_store(pages, _pages_in(controller.backup_queue), buffer, heads_hit)

    def _time_step(self, scheduler: Any, batch: Any) -> None:
        began_at = batch.launch_ts if batch.after_idle_gap else self._stepped_at
        self._stepped_at = time.monotonic()
        tokens = batch.extend_num_tokens if batch.forward_mode.is_extend() else 0
        # A smaller step is mostly overhead.
        if (
            began_at
            and tokens > (scheduler.chunked_prefill_size or scheduler.max_prefill_tokens) // 4
        ):
            self.gpu_cost.add(began_at, self._stepped_at, tokens)

    def _note_queue(self, scheduler: Any) -> None:
        chunked, ahead = scheduler.chunked_req, dict[object, int]()
        waiting = total = chunked.seqlen - chunked.prefix_len if chunked else 0
        for each in itertools.islice(scheduler.waiting_queue, _MAX_REQUESTS_SEEN):
            ahead[each.cache_request_handle] = total
            total += each.seqlen - each.prefix_len
            if each.cache_request_handle not in scheduler.tree_cache.ongoing_prefetch:
                waiting += each.seqlen - each.prefix_len - each.host_hit_length
        self._waiting_tokens, self._tokens_ahead = waiting, ahead | {None: total}


def _pages_in(*queues: Any) -> int:
    operations: Iterable[Any] = itertools.chain(*(each.queue.copy() for each in queues))
    return sum(len(each.hash_value) for each in operations if each)
