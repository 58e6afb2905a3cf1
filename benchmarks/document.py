"""Prints the long prompt of the demo."""

from kvflash.bench.document import QUESTION, logbook

if __name__ == "__main__":
    print(f"{logbook(132)}\n\n{QUESTION}")
