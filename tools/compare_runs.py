"""Shows two results of `kvflash generate --json`, a miss and a hit, side by side."""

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
    miss, hit = (json.loads(Path(path).read_text()) for path in sys.argv[1:])
    print(f"\n{'':18}{'recompute':>12}{'read-back':>12}")
    for label, cell in ROWS:
        print(f"{label:18}{cell.format(**miss):>12}{cell.format(**hit):>12}")
    print(f"\nrecompute: {miss['text']!r}\nread-back: {hit['text']!r}\n")
    if not hit["cached_tokens"]:
        sys.exit("demo: the second process found nothing in the store")
    if miss["token_ids"] != hit["token_ids"]:
        sys.exit("demo: the two answers differ")
    where = "a CPU; a GPU narrows the gap" if hit["device"] == "cpu" else hit["device"]
    print(
        f"The same answer, with its first token {miss['ttft_s'] / hit['ttft_s']:.0f} times sooner."
    )
    print(f"Prefill ran on {where}.")


if __name__ == "__main__":
    main()
