"""How long a short request to `bertlab serve` takes while eight of 400 KB are in flight, and the memory used.

python benchmarks/serving_under_strain.py sentences.txt CLASSIFIER TAGGER

Each long request is sent again as soon as it is answered. It is either one text, which a classifier cuts and
a tagger may refuse, or 200 texts, which both must work through. The clients share the machine with the
server, on loopback.
"""

import argparse
import asyncio
import json
import re
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Sequence
from itertools import cycle, islice
from pathlib import Path

import aiohttp
import numpy as np
import psutil

LONG_REQUESTS, LONG_BYTES = 8, 400_000
PAUSE = 0.05  # Seconds between short requests, so that they meet the long ones' work at any point.


async def post(session: aiohttp.ClientSession, body: bytes) -> int:
    async with session.post("/predictions", data=body, headers={"Content-Type": "application/json"}) as reply:
        await reply.read()
        return reply.status


async def probe(
    session: aiohttp.ClientSession, sentences: Sequence[str], seconds: float, server: psutil.Process
) -> tuple[np.ndarray, float]:
    """The milliseconds that each short request took, and the server's most megabytes."""
    waits, memory, end = [], 0, time.perf_counter() + seconds
    for sentence in cycle(sentences):
        if (started := time.perf_counter()) > end:
            break
        status = await post(session, json.dumps({"inputs": [sentence]}).encode())
        waits.append(time.perf_counter() - started)
        assert status == 200, status
        memory = max(memory, server.memory_info().rss)
        await asyncio.sleep(PAUSE)
    return 1000 * np.array(waits), memory / 2**20


async def measure(address: str, sentences: Sequence[str], seconds: float, server: psutil.Process) -> None:
    text = " ".join(islice(cycle(sentences), LONG_BYTES // 10))[:LONG_BYTES]
    forms = {
        "one text": [text],
        "200 texts": [
            text[start : start + LONG_BYTES // 200] for start in range(0, LONG_BYTES, LONG_BYTES // 200)
        ],
    }
    short = sentences[:20]  # Few, so that every phase meets the same ones.

    async def send_again_and_again(body: bytes, statuses: Counter[int]) -> None:
        while True:
            statuses[await post(session, body)] += 1

    async with aiohttp.ClientSession(address) as session:
        await probe(session, short, 1, server)
        alone, memory = await probe(session, short, 3, server)
        print(f"  alone: {described(alone)}; {memory:,.0f} MB")
        for name, texts in forms.items():
            body, statuses = json.dumps({"inputs": texts}).encode(), Counter[int]()
            senders = [
                asyncio.create_task(send_again_and_again(body, statuses)) for _ in range(LONG_REQUESTS)
            ]
            waits, memory = await probe(session, short, seconds, server)
            for sender in senders:
                sender.cancel()
            print(
                f"  beside {name}: {described(waits)}; median {np.median(waits) / np.median(alone):.1f}x; "
                f"{memory:,.0f} MB; long replies by status: {dict(statuses)}",
                flush=True,
            )


def described(waits: np.ndarray) -> str:
    median, high = np.percentile(waits, [50, 95])
    return f"median {median:.1f} ms, p95 {high:.1f}, longest {waits.max():.1f}, of {len(waits)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", type=Path, help="one text a line, up to its first tab")
    parser.add_argument("checkpoints", nargs="+")
    parser.add_argument("--seconds", type=float, default=12, help="under each kind of load")
    options = parser.parse_args()
    sentences = [line.split("\t")[0] for line in options.file.read_text("utf-8").splitlines()]
    for checkpoint in options.checkpoints:
        print(checkpoint)
        command = [sys.executable, "-P", "-m", "bertlab", "serve", f"checkpoint={checkpoint}", "port=0"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
            try:
                address = next(
                    found[0] for line in server.stderr if (found := re.search(r"http://[\d.:]+", line))
                )
                asyncio.run(measure(address, sentences, options.seconds, psutil.Process(server.pid)))
            finally:
                server.kill()  # It need not finish the long requests.


if __name__ == "__main__":
    main()
