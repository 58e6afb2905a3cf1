"""Checks a store's superblocks, directories and the checksum of every block.

It writes nothing without --repair. An unclean shutdown alone is not damage. The exit status is 0 if
the store is clean, 1 if it was repaired, 4 if damage is left, 8 if it could not be checked, and 16
for bad usage.
"""

import argparse
import json
import sys
from collections.abc import Sequence

from tqdm import tqdm

from kvflash.cli.arguments import add_drive_paths, drive_paths
from kvflash.cli.failures import Parser, run_guarded
from kvflash.volume.survey import survey_locked

CLEAN, REPAIRED, DAMAGED, NOT_CHECKED, BAD_USAGE = 0, 1, 4, 8, 16
_MOST_LINES = 50


class _Parser(Parser):
    bad_usage = BAD_USAGE


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="kvflash-fsck", description=__doc__)
    add_drive_paths(parser)
    parser.add_argument("--repair", action="store_true", help="drop what is damaged, keep the rest")
    parser.add_argument("--quick", action="store_true", help="do not read the blocks themselves")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    args = parser.parse_args(argv)
    return run_guarded(parser.prog, lambda: _run(args), failed=NOT_CHECKED)


def _run(args: argparse.Namespace) -> int:
    with survey_locked(drive_paths(args), writable=args.repair) as found:
        if not args.quick:
            total = found.index.stored_bytes
            with tqdm(total=total, unit="B", unit_scale=True, leave=False, disable=None) as bar:
                found.check_payload(bar.update)
        damaged = sum(finding.damage for finding in found.findings)
        status = DAMAGED if damaged else CLEAN
        if damaged and args.repair:
            try:
                found.repair()
                status = REPAIRED
            except OSError as error:
                print(
                    f"kvflash-fsck: cannot repair {error.filename}: {error.strerror}",
                    file=sys.stderr,
                )
    blocks = len(found.index)
    if args.json:
        findings = [vars(each) | {"key": each.key and each.key.hex()} for each in found.findings]
        result = {"blocks": blocks, "damaged": damaged, "repaired": status == REPAIRED}
        print(json.dumps(result | {"findings": findings}))
        return status
    for finding in sorted(found.findings, key=lambda each: not each.damage)[:_MOST_LINES]:
        print(f"{finding.path}: {'damage' if finding.damage else 'note'}: {finding.message}")
    if (more := len(found.findings) - _MOST_LINES) > 0:
        print(f"and {more} more; --json lists all")
    verdict = {CLEAN: "clean", REPAIRED: "repaired", DAMAGED: "--repair drops what is damaged"}
    kind = "listed" if args.quick else "sound"
    print(f"{blocks} {kind} blocks, {damaged} damaged: {verdict[status]}")
    return status


if __name__ == "__main__":
    sys.exit(main())
