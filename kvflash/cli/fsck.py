"""Checks a store's superblocks, directories and the checksum of every block.

It writes nothing without --repair. An unclean shutdown alone is not damage. The exit status is 0 if
the store is clean, 1 if it was repaired, 4 if damage is left, 8 if it could not be checked, and 16
for bad usage. On a shared store that is running, its server checks the blocks, but not the
superblocks and directories, and always drops those that fail.
"""

import argparse
import json
import sys
from collections.abc import Sequence

from tqdm import tqdm

from kvflash.cli.arguments import add_drive_paths, drive_paths, size
from kvflash.cli.failures import CommandError, run_guarded
from kvflash.cli.parser import Parser
from kvflash.cli.store.existing import explaining_in_use, find_server
from kvflash.cli.store.scrub import RateLimiter, scrub
from kvflash.client.control import LiveStore
from kvflash.core.units import MIB, PAGE_BYTES
from kvflash.volume.survey import Finding, survey_locked

CLEAN, REPAIRED, DAMAGED, NOT_CHECKED, BAD_USAGE = 0, 1, 4, 8, 16
_MAX_LINES = 50
_LIVE_BYTES_PER_S = 200 * MIB


class _Parser(Parser):
    bad_usage = BAD_USAGE


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="kvflash-fsck", description=__doc__)
    add_drive_paths(parser)
    parser.add_argument("--repair", action="store_true", help="drop what is damaged, keep the rest")
    parser.add_argument("--quick", action="store_true", help="do not read the blocks themselves")
    parser.add_argument(
        "--rate",
        type=_rate,
        metavar="SIZE",
        help="the most to read in a second; 0 is no limit (200MiB on a running store, else 0)",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    args = parser.parse_args(argv)
    return run_guarded(parser.prog, lambda: _run(args), failed=NOT_CHECKED)


def _rate(text: str) -> int:
    if 0 < (rate := size(text.removesuffix("/s"))) < PAGE_BYTES:
        raise argparse.ArgumentTypeError(f"{rate} bytes a second is too slow; try {rate}MiB")
    return rate


def _run(args: argparse.Namespace) -> int:
    live = find_server(drive_paths(args))
    status, blocks, findings = _check_closed(args) if live is None else _check_live(live, args)
    damaged = sum(finding.damage for finding in findings)
    repaired = status == REPAIRED or (live is not None and damaged > 0)
    if args.json:
        rows = [vars(each) | {"key": each.key and each.key.hex()} for each in findings]
        result = {"blocks": blocks, "damaged": damaged, "repaired": repaired}
        print(json.dumps(result | {"findings": rows} | ({} if live is None else {"live": True})))
        return status
    for finding in sorted(findings, key=lambda each: not each.damage)[:_MAX_LINES]:
        print(f"{finding.path}: {'damage' if finding.damage else 'note'}: {finding.message}")
    if (more := len(findings) - _MAX_LINES) > 0:
        print(f"and {more} more; --json lists all")
    if live is not None:
        print("note: the store is running, so its superblocks and directories were not checked")
    verdict = {
        CLEAN: "clean",
        REPAIRED: "repaired" if live is None else "the server has dropped them",
        DAMAGED: "--repair drops what is damaged",
        NOT_CHECKED: "a drive was not checked",
    }
    kind = "listed" if args.quick else "sound"
    print(f"{blocks} {kind} blocks, {damaged} damaged: {verdict[status]}")
    return status


def _check_live(store: LiveStore, args: argparse.Namespace) -> tuple[int, int, list[Finding]]:
    with store:
        if args.quick:
            raise CommandError(
                "--quick checks only the superblocks and directories, which this store's server "
                "keeps rewriting; leave it out to check the blocks, or use `kvflash stat`"
            )
        rate = _LIVE_BYTES_PER_S if args.rate is None else args.rate
        blocks, findings = scrub(store, RateLimiter(rate))
    kinds = {finding.kind for finding in findings}
    return NOT_CHECKED if "drive" in kinds else REPAIRED if kinds else CLEAN, blocks, findings


def _check_closed(args: argparse.Namespace) -> tuple[int, int, list[Finding]]:
    with explaining_in_use(), survey_locked(drive_paths(args), writable=args.repair) as found:
        if not args.quick:
            total, limiter = found.index.stored_bytes, RateLimiter(args.rate or 0)
            with tqdm(total=total, unit="B", unit_scale=True, leave=False, disable=None) as bar:

                def progress(nbytes: int) -> None:
                    bar.update(nbytes)
                    limiter.pay(nbytes)

                found.check_payload(progress)
        status = DAMAGED if any(finding.damage for finding in found.findings) else CLEAN
        if status == DAMAGED and args.repair:
            try:
                found.repair()
                status = REPAIRED
            except OSError as error:
                print(
                    f"kvflash-fsck: cannot repair {error.filename}: {error.strerror}",
                    file=sys.stderr,
                )
    return status, len(found.index), found.findings


if __name__ == "__main__":
    sys.exit(main())
