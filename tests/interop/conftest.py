import pytest

from tests.running import run


@pytest.fixture(scope="session")
def trained(tmp_path_factory, own_task):
    """Short runs by name, each trained when first asked for."""
    folder, runs = tmp_path_factory.mktemp("trained"), {}
    (folder / "ngrams.txt").write_text("red cat\nthe\nriver\ndog\nhill\n")
    pre_ln = ["model.pretrained=null", "model.pre_ln=true", "model.config={model}"]
    apart = ["distill.sep_layers=2", "distill.alpha=0", "distill.beta=0"]
    recipes = {
        "classify": ["classify", "epochs=2", "checkpoints.snapshot_every=3"],
        "choice": ["choice"],
        "qa": ["qa"],
        "ngrams": ["classify", f"model.ngrams={folder / 'ngrams.txt'}", "model.ngram_layers=2"],
        "qa_apart": ["qa", *apart],
        "choice_apart": ["choice", *apart, *pre_ln],
    }

    def get(name):
        if name not in runs:
            kind, *extra = recipes[name]
            usual = dict(override.split("=", 1) for override in own_task(kind))
            given = dict(one.format(model=usual["model.pretrained"]).split("=", 1) for one in extra)
            overrides = [f"{key}={value}" for key, value in (usual | given).items()]
            runs[name] = run("train", folder / name, *overrides, "select=last")
        return runs[name]

    return get
