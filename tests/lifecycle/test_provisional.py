from expmgr.lifecycle.provisional import WatchedFiles


def test_what_the_script_wrote_moves_to_its_own_run_and_another_launchs_refusal_stays(tmp_path):
    finished, new = tmp_path / "finished", tmp_path / "new"
    finished.mkdir()
    (finished / "artifacts.json").write_text("earlier")
    watched = WatchedFiles(finished)
    for name in ("artifacts.json", "refusals.json"):
        (finished / name).write_text("now")
    watched.move_changes(new)
    assert {file.name: file.read_text() for file in new.iterdir()} == {"artifacts.json": "now"}
    assert [file.read_text() for file in sorted(finished.iterdir())] == ["earlier", "now"]
