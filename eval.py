"""The same as `bertlab eval`. See `python eval.py --help`."""

import sys

from bertlab.cli import main

if __name__ == "__main__":
    sys.exit(main(["eval", *sys.argv[1:]]))
