"""Write a log of requests out as a trace of block ids, which holds no text and can be shared.

The trace goes to standard output, for kvflash plan and kvflash replay. It keeps each request's time
since the first, its length, its session as a number, and which blocks it shares with others.
"""

import argparse
import sys

from kvflash.cli.plan import trace_options
from kvflash.sizing.traces.trace import trace_lines


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("trace", metavar="LOG", help=trace_options.FORMATS)
    trace_options.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    sys.stdout.writelines(trace_lines(trace_options.read(args)))
    return 0
