"""Which stored teacher a student takes."""

import os
import shutil
from pathlib import Path

import pytest
import torch

from tests.running import run
from tests.tiny import examples, write_lines


@pytest.mark.slow
def test_a_teacher_is_shared_until_its_data_or_its_starting_weights_change(own_task, tiny_bert, monkeypatch):
    start, train = shutil.copytree(tiny_bert, Path("start")), Path("train.jsonl")
    keys = [*own_task(), f"model.pretrained={start}", f"data.train={train}", "distill.alpha=1", "max_steps=1"]

    def teacher_of(*overrides):
        results = run("train", "student", *keys, *overrides, "overwrite=true").read_results()
        return results["distillation"]["teacher"]["name"]

    write_lines(train, examples("classify", 11))
    first = teacher_of()
    with monkeypatch.context() as patch:
        patch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
        patch.delenv("ONEDNN_MAX_CPU_ISA")
        assert teacher_of("precision=bf16") == first
    os.utime(start / "model.safetensors", (1, 1))
    second = teacher_of()
    write_lines(train, examples("classify", 12))
    assert len({first, second, teacher_of()}) == 3
