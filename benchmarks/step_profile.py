"""Where the time of an update on a CPU goes. The arguments are those of `bertlab benchmark`.

python benchmarks/step_profile.py task=mrpc model=minilm
"""

import json
import sys
import tempfile
from collections import Counter
from pathlib import Path

from contest import python

# Attention's products are `bmm`, and so count apart.
LINEAR_PRODUCTS = ("aten::mm", "aten::addmm", "aten::convolution", "aten::convolution_backward")
LISTED = 12


def main() -> None:
    with tempfile.TemporaryDirectory() as out:
        keys = ["warmup_steps=12", *sys.argv[1:], "profile=torch", "scored_examples=2", "logger=csv"]
        python("-m", "bertlab", "benchmark", *keys, f"out={out}")
        events = json.loads(Path(out, "trace.json").read_bytes())["traceEvents"]
        results = json.loads(Path(out, "results.json").read_bytes())
    operators = [one for one in events if one.get("cat") == "cpu_op" and one["name"].startswith("aten::")]
    wrappers = ("aten::linear", "aten::conv2d")
    seconds: Counter[str] = Counter()
    end = 0.0
    for event in sorted(operators, key=lambda one: (one["ts"], -one["dur"])):
        if event["ts"] >= end and event["name"] not in wrappers:  # Else it is part of another.
            seconds[event["name"]] += event["dur"] / 1e6
            end = event["ts"] + event["dur"]
    whole = results["seconds"]
    print(f"{1000 * whole / results['benchmark']['steps']:.0f} ms in {results['environment']['precision']}")
    print(
        f"{sum(seconds.pop(name, 0) for name in LINEAR_PRODUCTS) / whole:6.1%}  the linear layers' products"
    )
    for name, spent in seconds.most_common(LISTED):
        print(f"{spent / whole:6.1%}  {name}")


if __name__ == "__main__":
    main()
