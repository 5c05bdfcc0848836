"""The two Paddle readers on whole, damaged and randomly changed files."""

import os
import pickle
import random
import struct
import tracemalloc
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest

from bertlab.errors import UserError
from bertlab.interop.convert.paddle import read_pdparams, read_variable
from tests.interop.foreign import fluid_bytes

MATRIX = np.arange(12, dtype=np.float32).reshape(3, 4)
ARRAYS = {"weight": MATRIX, "half": MATRIX.astype(np.float16), "ids": np.arange(3)}
CUT = {
    "weight@@.0": MATRIX.ravel()[:5],
    "weight@@.1": MATRIX.ravel()[5:],
    "UnpackBigParamInfor@@": {"weight": {"OriginShape": (3, 4), "slices": ["weight@@.0", "weight@@.1"]}},
}
SAMPLES = [
    *((read_variable, fluid_bytes(array)) for array in ARRAYS.values()),
    *((read_pdparams, pickle.dumps(entries, protocol)) for entries in (ARRAYS, CUT) for protocol in (2, 4)),
]
ROUNDS = int(os.environ.get("BERTLAB_FUZZ_ROUNDS", 400))


def read(reader, content):
    Path("file").unlink(missing_ok=True)  # Writing over a file makes some file systems flush it.
    Path("file").write_bytes(content)
    return reader(Path("file"))


def test_the_header_that_paddle_writes():
    values = np.arange(32 * 128, dtype="<f4")
    content = struct.pack("<IQIi", 0, 0, 0, 7) + bytes.fromhex("08051020108001") + values.tobytes()
    np.testing.assert_array_equal(read(read_variable, content), values.reshape(32, 128), strict=True)


@pytest.mark.parametrize("protocol", [2, 3, 4])
@pytest.mark.parametrize(
    "entries",
    [
        OrderedDict(weight=MATRIX),
        {"weight": np.asfortranarray(MATRIX)},
        {"weight": MATRIX.astype(">f8")},
        {"weight": ("linear_0.w_0", MATRIX)},
        {"weight": (MATRIX.view(np.uint32) >> 16).astype(np.uint16)},
        CUT,
    ],
    ids=["ordered", "column-major", "big-endian", "named", "bfloat16", "cut"],
)
def test_the_forms_of_an_array(entries, protocol):
    arrays = read(read_pdparams, pickle.dumps(entries, protocol))
    assert list(arrays) == ["weight"]
    np.testing.assert_array_equal(arrays["weight"], MATRIX)


@pytest.mark.parametrize(("reader", "content"), SAMPLES, ids=range(len(SAMPLES)))
def test_every_truncation_is_refused(reader, content):
    for size in range(len(content)):
        with pytest.raises(UserError, match="file is not a whole"):
            read(reader, content[:size])


@pytest.mark.parametrize(
    ("reader", "content"),
    [
        (read_variable, fluid_bytes(MATRIX, shape=[2**15, 2**15])),
        (read_pdparams, b"\x80\x04\x8e" + struct.pack("<Q", 2**32)),  # That many bytes follow.
        (read_pdparams, b"\x80\x04Nr\xff\xff\xff\x3f."),  # A memo index of a billion.
        (read_pdparams, pickle.dumps(dict.fromkeys(map(str, range(1000)), np.ones(10**4)), 2)),
    ],
    ids=["shape", "length", "memo", "aliases"],
)
def test_a_small_file_cannot_claim_much_memory(reader, content):
    tracemalloc.start()
    try:
        with pytest.raises(UserError):
            read(reader, content)
        assert tracemalloc.get_traced_memory()[1] < 5e6
    finally:
        tracemalloc.stop()


def mutated(content, rng):
    changed = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 5])):
        start, source = rng.randrange(len(changed) + 1), rng.randrange(len(content))
        new = rng.choice([rng.randbytes(1), b"\xff" * 8, b"\0", b"", content[source:][: rng.randint(1, 30)]])
        changed[start : start + rng.choice([len(new), len(new), 0, 1, 8])] = new
    return bytes(changed)


@pytest.mark.parametrize(("reader", "content"), SAMPLES, ids=range(len(SAMPLES)))
def test_a_changed_file_gives_arrays_or_a_short_message(reader, content):
    rng, refusals = random.Random(0), 0
    for _ in range(ROUNDS):
        changed = mutated(content, rng)
        try:
            result = read(reader, changed)
        except UserError as error:
            assert len(str(error)) < 500
            refusals += 1
        else:
            arrays = result.values() if isinstance(result, dict) else [result]
            assert all(array.dtype.kind in "fi" and array.nbytes <= 2 * len(changed) for array in arrays)
    assert 0 < refusals < ROUNDS
