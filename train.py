"""The same as `bertlab train`. See `python train.py --help`."""

from bertlab.entry import run

if __name__ == "__main__":
    run("train")
