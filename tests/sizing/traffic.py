"""Made-up chat traffic: conversations that share a system prompt and grow with each turn."""

import itertools
import random

from kvflash.sizing.traces.trace import Request, key_of


def chat_requests(count, open_conversations=40, ending=0.25, turn_blocks=(2, 8), seed=0):
    rng, ids = random.Random(seed), map(key_of, itertools.count())
    system = [next(ids), next(ids)]
    histories = [system] * open_conversations
    requests = []
    for time_s in range(count):
        slot = rng.randrange(open_conversations)
        history = system if rng.random() < ending else histories[slot]
        histories[slot] = [*history, *itertools.islice(ids, rng.randint(*turn_blocks))]
        requests.append(Request(time_s, histories[slot]))
    return requests
