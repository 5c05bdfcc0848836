"""The imitation of `docker build` fails where the real one would."""

import runpy

import pytest

from tests.running import ROOT

build = runpy.run_path(str(ROOT / ".ci/image.py"))["build"]


@pytest.mark.parametrize(
    "line", ["COPY deleted deleted", "COPY ignored ./", "COPY absent ./", "ADD kept kept"]
)
def test_a_dockerfile_that_cannot_be_followed_is_refused(line, tmp_path):
    for name in ("kept/a/b.py", "kept/__pycache__/b.pyc", "deleted/__pycache__/c.pyc", "ignored", "lock"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / ".dockerignore").write_text("*\n!kept\n!deleted\n!absent\n!lock\n**/__pycache__\n")
    (tmp_path / "Dockerfile").write_text(f"FROM python\nCOPY lock ./\nCOPY kept own\n{line}\n")
    with pytest.raises(SystemExit, match=line.split()[1]):
        build(tmp_path, source := tmp_path / "source", {})
    assert {one for one in source.rglob("*") if one.is_file()} == {source / "lock", source / "own/a/b.py"}
