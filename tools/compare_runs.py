"""Shows results of `kvflash generate --json`, a miss and then hits, side by side."""

import json
import sys
from pathlib import Path

ROWS = (
    ("prompt tokens", "{prompt_tokens:,}"),
    ("read from flash", "{cached_tokens:,}"),
    ("sunk to flash", "{stored_tokens:,}"),
    ("first token after", "{ttft_s:.3f} s"),
)


def main() -> None:
    runs = {Path(path).stem: json.loads(Path(path).read_text()) for path in sys.argv[1:]}
    print("\n" + " " * 18 + "".join(f"{name:>12}" for name in runs))
    for label, cell in ROWS:
        print(f"{label:18}" + "".join(f"{cell.format(**run):>12}" for run in runs.values()))
    print("", *(f"{name}: {run['text']!r}" for name, run in runs.items()), "", sep="\n")
    miss, *hits = runs.values()
    if not all(hit["cached_tokens"] for hit in hits):
        sys.exit("demo: a later process found nothing in the store")
    if any(miss["token_ids"] != hit["token_ids"] for hit in hits):
        sys.exit("demo: the answers differ")
    hit = max(hits, key=lambda hit: hit["ttft_s"])
    where = "a CPU; a GPU narrows the gap" if hit["device"] == "cpu" else hit["device"]
    print(
        f"The same answer, with its first token {miss['ttft_s'] / hit['ttft_s']:.0f} times sooner."
    )
    print(f"Prefill ran on {where}.")


if __name__ == "__main__":
    main()
