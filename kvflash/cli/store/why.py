"""Say why blocks missed, the largest cause first, and what would cure each.

A shared store's server answers from all lookups since it started. Otherwise the answer is from the
summary that the store saves once a minute and when it closes. It writes nothing.
"""

import argparse
import json
import textwrap

from kvflash.cli.arguments import add_drive_paths, drive_paths
from kvflash.cli.store.existing import find_server
from kvflash.sizing.findings import findings_of
from kvflash.volume.survey import saved_evidence

_MIN_SHARE = 0.005  # Only the JSON has smaller causes.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_drive_paths(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> int:
    if (live := find_server(paths := drive_paths(args))) is None:
        evidence = saved_evidence(paths)
    else:
        with live:
            evidence = live.status()["evidence"]
    asked = evidence.get("looked_up_blocks", 0)
    findings = findings_of(evidence) if asked else []
    found = asked - sum(evidence.get("miss_causes", {}).values())
    if args.json:
        counts = {name: evidence.get(name, {}) for name in ("miss_causes", "drop_causes")}
        summary = {"looked_up_blocks": asked, "hit_ratio": found / asked if asked else None}
        causes = {"causes": list(map(vars, findings)), "hit_curve": evidence.get("hit_curve", [])}
        print(json.dumps(summary | causes | counts))
        return 0
    if not asked:
        print("There are too few lookups to tell. Ask again when the store has served requests.")
        return 0
    print(f"{found / asked:.1%} of the {asked:,} blocks that were looked up were found.")
    for each in (each for each in findings if each.missed_blocks >= _MIN_SHARE * asked):
        text = (
            f"{each.missed_blocks / asked:.1%} missed because {each.reason}. {each.cure}. "
            f"That could bring up to {each.gained_blocks:,} more hits, for a hit ratio of "
            f"{(found + each.gained_blocks) / asked:.1%}."
        )
        print("\n" + textwrap.fill(text, 100, break_long_words=False, break_on_hyphens=False))
    return 0
