"""`python -m kvflash`."""

import sys

from kvflash.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
