"""A bounded load test of `bertlab serve` on loopback, against `predict` on the same texts.

python benchmarks/serving.py distilbert/distilbert-base-uncased-finetuned-sst-2-english sentences.txt

The checkpoint may be an export. Each client sends one text at a time, on a connection that it keeps. The
clients share the machine with the server, so they speak plain HTTP: a client library would take several
times as much of its cores.
"""

import argparse
import asyncio
import json
import re
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import bertlab
from bertlab.training.runtime.process import tune_for_work

_REQUEST = (
    b"POST /predictions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    b"Content-Length: %d\r\n\r\n%s"
)


async def under_load(address: str, texts: Sequence[str], clients: int) -> tuple[list[Any], list[float]]:
    """Each text's prediction and latency. A request that fails ends the test."""
    predictions, seconds, waiting = [None] * len(texts), [], iter(enumerate(texts))

    async def client() -> None:
        reader, writer = await asyncio.open_connection(*address.removeprefix("http://").split(":"))
        for number, text in waiting:
            started, body = time.perf_counter(), json.dumps({"inputs": [text]}).encode()
            writer.write(_REQUEST % (len(body), body))
            head = await reader.readuntil(b"\r\n\r\n")
            reply = await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))
            if not head.startswith(b"HTTP/1.1 200"):
                raise RuntimeError(reply)
            (predictions[number],) = json.loads(reply)
            seconds.append(time.perf_counter() - started)
        writer.close()

    await asyncio.gather(*(client() for _ in range(clients)))
    return predictions, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkpoint", help="a classifier")
    parser.add_argument("file", type=Path, help="one text a line, up to its first tab")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=15, help="one round is off by ten points or so")
    parser.add_argument("--python", default=sys.executable, help="the server's, as of the serving install")
    options = parser.parse_args()
    texts = [line.split("\t")[0] for line in options.file.read_text("utf-8").splitlines()]
    command = [options.python, "-m", "bertlab", "serve", f"checkpoint={options.checkpoint}", "port=0"]
    started = time.perf_counter()
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            address = next(
                found[0] for line in server.stderr if (found := re.search(r"http://[\d.:]+", line))
            )
            asyncio.run(under_load(address, texts[:1], 1))
            print(f"First answer: {time.perf_counter() - started:.1f} s after the start")
            model = bertlab.load(options.checkpoint)
            tune_for_work()
            model.predict(texts[:64]), asyncio.run(under_load(address, texts[:64], options.clients))
            shares = []
            for _ in range(options.rounds):
                started = time.perf_counter()
                expected = model.predict(texts)
                between = time.perf_counter()
                served, seconds = asyncio.run(under_load(address, texts, options.clients))
                offline, online = (
                    len(texts) / (between - started),
                    len(texts) / (time.perf_counter() - between),
                )
                shares.append(online / offline)
                same = sum(a["prediction"] == b["prediction"] for a, b in zip(served, expected, strict=True))
                p50, p99 = 1000 * np.percentile(seconds, [50, 99])
                print(
                    f"{online:.1f} texts/s, {online / offline:.0%} of predict's {offline:.1f}; "
                    f"p50 {p50:.0f} ms, p99 {p99:.0f} ms; {same} of {len(texts)} answers equal; "
                    f"the server has {psutil.Process(server.pid).memory_info().rss / 2**20:,.0f} MB",
                    flush=True,
                )
            spread = f"{len(shares)} rounds, from {min(shares):.0%} to {max(shares):.0%}"
            print(f"Median: {np.median(shares):.0%} ({spread})")
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
