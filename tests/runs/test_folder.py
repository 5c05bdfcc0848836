from pathlib import Path

from bertlab.runs.folder import new_folder


def test_what_a_killed_command_left_goes_when_it_runs_again():
    for leftover in (".out.0123456789ab.partial", ".other.0123456789ab.partial", "kept/.x.partial"):
        Path(leftover).mkdir(parents=True)
    for out in ("out", "kept"):
        with new_folder(out) as folder:
            (folder / "file").touch()
        assert [one.name for one in Path(out).iterdir()] == ["file"]
    assert sorted(one.name for one in Path().iterdir()) == [".other.0123456789ab.partial", "kept", "out"]
