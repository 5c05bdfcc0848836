"""The same as `bertlab train`. See `python train.py --help`."""

# Hydra's tab completion offers itself to a script that mentions @hydra.main.
from bertlab.entry import run

if __name__ == "__main__":
    run("train")
