"""The same as `bertlab pretrain`. See `python pretrain.py --help`."""

import sys

from bertlab.cli import main

if __name__ == "__main__":
    sys.exit(main(["pretrain", *sys.argv[1:]]))
