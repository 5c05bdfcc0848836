"""The same as `bertlab pretrain`. See `python pretrain.py --help`."""

from bertlab.entry import run

if __name__ == "__main__":
    run("pretrain")
