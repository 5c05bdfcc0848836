"""The same as `bertlab eval`. See `python eval.py --help`."""

from bertlab.entry import run

if __name__ == "__main__":
    run("eval")
