"""The `kvflash` command.

A subcommand is a module with `add_arguments(parser)` and `run(args) -> int`, whose docstring is its
help. Every one is imported at start, so it must leave heavy imports to `run`. One that sets a
default for `passed_on` gets the arguments that it does not know there, and one that sets a default
for `after_dashes` gets those after `--`.
"""

import sys
from collections.abc import Sequence

from kvflash.cli.failures import BAD_USAGE, run_guarded
from kvflash.cli.models import generate, transformers_serve, vllm, warm
from kvflash.cli.parser import Parser
from kvflash.cli.plan import plan, replay, trace
from kvflash.cli.store import (
    cluster,
    doctor,
    drive,
    format,
    purge,
    quota,
    resize,
    serve,
    stat,
    top,
    why,
)

_COMMANDS = {
    "vllm": vllm,
    "generate": generate,
    "warm": warm,
    "transformers-serve": transformers_serve,
    "replay": replay,
    "plan": plan,
    "trace": trace,
    "serve": serve,
    "doctor": doctor,
    "stat": stat,
    "top": top,
    "why": why,
    "purge": purge,
    "quota": quota,
    "resize": resize,
    "drive": drive,
    "format": format,
    "cluster": cluster,
}
_PROGRAMS = {"fsck": "checks a store", "bench": "measures a drive"}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    others = "; ".join(f"kvflash-{name} {job}" for name, job in _PROGRAMS.items())
    parser = Parser(
        prog="kvflash", description="Keeps an LLM's KV cache on flash.", epilog=f"{others}."
    )
    if argv and argv[0] in _PROGRAMS:
        parser.exit(BAD_USAGE, f"kvflash: that is a program of its own; run kvflash-{argv[0]}\n")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, module in _COMMANDS.items():
        text = module.__doc__ or ""
        command = commands.add_parser(name, help=text.partition("\n")[0], description=text)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    chosen = commands.choices.get(argv[0]) if argv else None
    if chosen and chosen.get_default("after_dashes") is not None and "--" in argv:
        chosen.set_defaults(after_dashes=list(argv[argv.index("--") + 1 :]))
        argv = argv[: argv.index("--")]
    args, unknown = parser.parse_known_args(argv)
    if "passed_on" in args:
        args.passed_on = unknown
    elif unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    return run_guarded(parser.prog, lambda: args.run(args))
