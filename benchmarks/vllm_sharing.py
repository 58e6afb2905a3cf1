"""Two `vllm serve` on one shared store, of which one is restarted under load.

The script fails unless each server loads every chunk that the other computed, before, during and
after the restart, and gives the same tokens. `--capacity` must hold all that one server computes
while the other restarts, so raise it on a GPU. Arguments after `--` go to `vllm serve`. Prints one
JSON object.
"""

import collections
import concurrent.futures
import contextlib
import json
import sys
import tempfile

import torch
from transformers import AutoModelForCausalLM
from vllm_serving import NEW_TOKENS, TAIL_TOKENS, make_parser, make_prompts, serving


def compute(server, prompt):
    return prompt, server.complete(prompt)[1]


def load(server, answers):
    """Checks that the server hits on another's answers, and counts the tokens that it loaded."""
    before = server.hit_tokens()
    for prompt, tokens in answers:
        assert server.complete(prompt)[1] == tokens
    hit_tokens = server.hit_tokens() - before
    assert hit_tokens == sum(len(prompt) - TAIL_TOKENS for prompt, _ in answers) > 0, hit_tokens
    return hit_tokens


def check_cpu_kernels(model, prompt, tokens):
    """Equal tokens would prove nothing if the stand-ins for vLLM's kernels ignored the KV."""
    model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    with torch.inference_mode():
        logits = model(torch.tensor([prompt + tokens[:-1]]), logits_to_keep=NEW_TOKENS).logits
    assert logits[0].argmax(-1).tolist() == tokens, "transformers gives other tokens"


def run(folder, arguments, pool, servers):
    def start():
        return servers.enter_context(serving("kvflash", folder, arguments))

    def restart(server, prompt):
        drained = server.complete(prompt, on_first_token=server.stop)[1]
        server.wait_until_stopped()
        return start(), (prompt, drained)

    count, prompts = arguments.prompts, make_prompts(arguments)
    first, second = (future.result() for future in [pool.submit(start), pool.submit(start)])
    answers = [compute(first, next(prompts)) for _ in range(2 * count)]
    assert first.hit_tokens() == 0
    first.wait_for_stores()
    results = {"second_hit_tokens": load(second, answers[:count]), "hit_tokens_in_restart": 0}
    print(results, file=sys.stderr)

    restarting = pool.submit(restart, first, next(prompts))
    first.stopping.wait(300)
    unseen, newest, requests = answers[count:], collections.deque(maxlen=count), 0
    while unseen or not restarting.done():
        if unseen:
            results["hit_tokens_in_restart"] += load(second, [unseen.pop()])
            requests += 1
        newest.append(compute(second, next(prompts)))
        requests += 1
    restarted, drained = restarting.result()
    second.wait_for_stores()
    results["requests_in_restart"] = requests
    results["restarted_hit_tokens_of_its_own"] = load(restarted, answers[:count])
    results["restarted_hit_tokens_of_second"] = load(restarted, newest)
    assert compute(restarted, drained[0]) == drained
    return results, answers[0]


def main():
    arguments = make_parser(__doc__).parse_args()
    with (
        tempfile.TemporaryDirectory(dir=arguments.dir) as folder,
        contextlib.ExitStack() as servers,
        concurrent.futures.ThreadPoolExecutor() as pool,
    ):
        results, answer = run(folder, arguments, pool, servers)
    if arguments.cpu:
        check_cpu_kernels(arguments.model, *answer)
    print(json.dumps(results))


if __name__ == "__main__":
    main()
