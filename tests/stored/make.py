"""Store what a release writes: `python tests/stored/make.py COMMIT` makes `COMMIT.tar.xz` beside this file.

The release's own code, taken from git, runs every command below on a tiny model and on made-up text.
The archive holds those inputs, the commands (`commands.json`), and all that each wrote, under its name.
An archive is made once and never again, because it stands for the files that users have.
"""

import getpass
import json
import os
import random
import signal
import socket
import subprocess
import sys
import tarfile
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

FOLDER = Path(__file__).resolve().parent
FIRST_RELEASE = "849cf77"
# Configs, and the hashes that name jobs and teachers, hold absolute paths. On Linux this one leads to the
# working directory, so the files can be unpacked anywhere and used with no byte changed.
HERE = "/proc/self/cwd"
# A teacher's name covers the time of its starting weights, and an archive keeps only whole seconds.
MODIFIED = 1_700_000_000

WORDS = "amber barn cedar dune elm fern gull heron inlet jetty kelp loch moor north oak pier".split()  # noqa: SIM905
JASPER = """
input = {features = 8}
labels.labels = [" ", "a", "b"]
jasper = [
  {filters = 4, repeat = 1, kernel = [5], stride = [2], dilation = [1], dropout = 0.0, residual = false},
  {filters = 6, repeat = 2, kernel = [3], stride = [1], dilation = [1], dropout = 0.0, residual = true},
]
"""


def commands(commit):
    """By what each writes. A run whose name ends in `_stopped` gets SIGTERM after two updates."""
    # Without dropout, a run's end does not depend on how a later release draws its random numbers. With a
    # large epsilon, Adam makes no steps of the rounding errors in gradients that should be zero.
    model = [f"model.pretrained={HERE}/inputs/model", "model.dropout=0", "lr=1e-2", "optim.eps=1e-3"]
    short = ["batch_size=4", "epochs=2", "logger=csv", "accelerator=cpu"]

    def train(task, file=None):
        data = [f"data.train={HERE}/inputs/{file or task}.jsonl", "data.max_length=32", "data.dev_share=0.25"]
        return ["train", f"task={task}", *data, *model, *short]

    def use(command, run, file, *keys):
        return [command, f"checkpoint={HERE}/{run}", f"input={HERE}/inputs/{file}", "accelerator=cpu", *keys]

    distil = [*train("qa"), "task.query_length=8", "task.doc_stride=12"]
    distil += [f"distill.teachers_dir={HERE}/teachers"]
    pretrain = ["pretrain", f"data.dir={HERE}/shards", *model, *short, "max_steps=5"]
    speech = ["train", "task=asr", f"model.config={HERE}/inputs/jasper.toml", *short]
    speech += [f"data.{split}={HERE}/inputs/clips.jsonl" for split in ("train", "dev")]
    corpus = [f"input={HERE}/inputs/corpus.txt", f"model.tokenizer={HERE}/inputs/model"]
    table = {
        "student": [*distil, "distill.sep_layers=2"],
        "student_stopped": [*distil, "distill.sep_layers=2"],
        "classify": train("classify"),
        "regress": train("regress"),
        "choice": train("choice"),
        "asr": speech,
        "shards": ["prepare", *corpus, "max_length=32", "test_share=0.25", "next_sentence=true"],
        "mlm": pretrain,
        "mlm_stopped": pretrain,
        "predictions": use("predict", "classify", "classify.jsonl"),
        "embeddings": use("embed", "classify", "passages.txt"),
        "export": ["export", f"checkpoint={HERE}/classify"],
        "student_export": ["export", f"checkpoint={HERE}/student"],
        "grid": [*distil, "-m", "distill.sep_layers=range(1,3)"],
        "search": [*train("classify"), "-m", "optim.weight_decay=interval(0.0,0.5)", "search.trials=2"],
        "comparison": ["compare", f"runs=[{HERE}/student,{HERE}/grid,{HERE}/classify]"],
    }
    dtypes = ["fp32", "fp16", "int8"]
    if commit != FIRST_RELEASE:
        dtypes += ["compressed"]
        table |= {task: train(task) for task in ("tag", "multilabel", "rank")}
        table |= {
            "embedding": train("embedding", "rank"),
            "many_classes": [*train("classify", "many_classes"), "batch_size=64", "data.dev_share=0.05"],
            "lora": [*train("classify"), "lora.rank=2"],
            "lora_stopped": [*train("classify"), "lora.rank=2"],
        }
    for dtype in dtypes:
        table[f"cache_{dtype}"] = use("index", "student", "passages.txt", f"dtype={dtype}")
        table[f"answers_{dtype}"] = use("predict", "student", "qa.jsonl", f"index={HERE}/cache_{dtype}")
    if commit != FIRST_RELEASE:
        shortlist = [f"index={HERE}/cache_int8", "candidates=3"]
        table["hits.jsonl"] = use("ask", "student", "questions.txt", *shortlist)
    return table


def write_inputs(folder):
    import numpy as np
    import soundfile
    import torch
    import transformers

    rng = random.Random(0)

    def text(fewest, most):
        return " ".join(rng.choices(WORDS, k=rng.randint(fewest, most)))

    def write(name, lines):
        lines = (line if isinstance(line, str) else json.dumps(line) for line in lines)
        (folder / name).write_text("".join(f"{line}\n" for line in lines))

    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", *WORDS]
    tokenizer = transformers.BertTokenizer(vocab={piece: index for index, piece in enumerate(pieces)})
    tokenizer.save_pretrained(folder / "model")
    sizes = {"hidden_size": 8, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 12}
    config = transformers.BertConfig(
        **sizes, vocab_size=len(pieces), max_position_embeddings=40, initializer_range=0.3
    )
    torch.manual_seed(0)
    transformers.BertForPreTraining(config).save_pretrained(folder / "model")
    os.utime(folder / "model/model.safetensors", (MODIFIED, MODIFIED))

    passages, questions = [text(10, 30) for _ in range(16)], [text(2, 5) for _ in range(16)]
    rows = {task: [] for task in ("qa", "classify", "regress", "choice", "tag", "multilabel", "rank")}
    for number, (question, passage) in enumerate(zip(questions, passages, strict=True)):
        words, pair = passage.split(), {"text": question, "text_pair": passage}
        answer = {"text": [words[3]], "answer_start": [passage.index(words[3])]}
        options = [text(2, 3) for _ in range(3)]
        tags = [{"gull": "B-BIRD", "heron": "B-BIRD", "loch": "B-PLACE"}.get(word, "O") for word in words]
        rows["qa"] += [{"id": f"q{number}", "question": question, "context": passage, "answers": answer}]
        rows["classify"] += [pair | {"label": ["ebb", "flood", "slack"][number % 3]}]
        rows["regress"] += [pair | {"label": round(rng.uniform(0, 5), 2)}]
        rows["choice"] += [
            {"article": passage, "question": question, "options": options, "answer": "ABC"[number % 3]}
        ]
        rows["tag"] += [{"tokens": words, "ner_tags": tags}]
        rows["multilabel"] += [pair | {"labels": [["sun"], ["mist"], ["sun", "mist"]][number % 3]}]
        rows["rank"] += [{"query": question, "passages": [passage, *options], "labels": [1, 0, 0, 0]}]
    rows["classify"] += [
        {"text": text(2, 5), "text_pair": text(4, 9), "label": ["ebb", "flood", "slack"][number % 3]}
        for number in range(8)
    ]
    rows["many_classes"] = [{"text": text(4, 6), "label": f"berth {number % 101}"} for number in range(404)]
    for name, lines in rows.items():
        write(f"{name}.jsonl", lines)
    write("passages.txt", passages)
    write("questions.txt", questions[:3])
    write("corpus.txt", ("".join(f"{text(4, 8)}.\n" for _ in range(6)) for _ in range(12)))

    (folder / "jasper.toml").write_text(JASPER)
    transcripts = ["a", "ab", "ba", "b"]
    for said in transcripts:
        tones = [np.sin(np.arange(1600) * 2 * np.pi / {"a": 16, "b": 10}[letter]) for letter in said]
        soundfile.write(folder / f"{said}.wav", np.concatenate(tones) / 2, 16000)
    write("clips.jsonl", ({"audio_filepath": f"{said}.wav", "text": said} for said in transcripts))


def run_commands(table):
    from bertlab.cli import main
    from bertlab.training.module import Learner

    training_step = Learner.training_step

    def stop_in_second_update(learner, *arguments):
        if learner.progress.step == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        training_step(learner, *arguments)

    for name, arguments in table.items():
        stops = name.endswith("_stopped")
        with (
            patch.object(Learner, "training_step", stop_in_second_update if stops else training_step),
            patch.object(socket, "gethostname", lambda: "localhost"),  # A search's journal has it.
        ):
            assert main([*arguments, f"out={HERE}/{name}"]) == (143 if stops else 0), name


def pack(folder, archive):
    """Without pictures, which are large, and the paths in logs and journals. Nothing else is edited."""
    for picture in list(folder.rglob("*.png")):
        picture.unlink()
    for log in folder.rglob("*.log"):
        log.write_text("")
    for journal in folder.rglob("study.journal"):
        journal.write_text(journal.read_text().replace(str(folder), HERE))
    private = [str(folder.parent), sys.prefix, str(FOLDER.parents[1]), f"/{getpass.getuser()}/"]
    private += [f'"{socket.gethostname()}:']

    def anonymous(member):
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=MODIFIED, deep=False)

    # Files of one name are much alike, so they compress best side by side.
    files = sorted(filter(Path.is_file, folder.rglob("*")), key=lambda file: (file.name, file))
    for file in files:
        assert not [text for text in private if text.encode() in file.read_bytes()], file
    with tarfile.open(archive, "x:xz") as packed:
        for file in files:
            packed.add(file, file.relative_to(folder), filter=anonymous)


def make(commit, scratch):
    code, stored = scratch / "code", scratch / "stored"
    subprocess.run(
        ["git", "-C", FOLDER.parents[1], "archive", "-o", scratch / "code.tar", commit], check=True
    )
    with tarfile.open(scratch / "code.tar") as archive:
        archive.extractall(code, filter="data")
    sys.path.insert(0, str(code))
    os.environ.update(PYTHONPATH=str(code), BERTLAB_CACHE=f"{HERE}/cache", OMP_NUM_THREADS="1")
    import bertlab

    assert Path(bertlab.__file__).is_relative_to(code)
    (stored / "inputs").mkdir(parents=True)
    os.chdir(stored)
    write_inputs(stored / "inputs")
    (stored / "commands.json").write_text(json.dumps(commands(commit), indent=2))
    run_commands(commands(commit))
    pack(stored, FOLDER / f"{commit}.tar.xz")


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        make(sys.argv[1], Path(scratch).resolve())
