"""People use MLflow too: they type notes, delete and restore runs, copy folders, and follow links."""

import math
import re
import shlex
import shutil

import pytest
from click.testing import CliRunner

from expmgr.cli import commands
from expmgr.errors import ExpmgrError
from expmgr.runs.folder import open_folder
from expmgr.runs.format.artifacts import save_artifact
from expmgr.runs.format.journal import JournalReader
from expmgr.runs.format.records import Origin
from expmgr.runs.format.results import record_result
from expmgr.tracking import remote, uploads
from expmgr.tracking.projection import Projection
from tests.helpers.mlflow_stores import all_shown, artifacts, client_of, new_database, shown
from tests.helpers.scripted_runs import ScriptedRun, fork_of, rough_night

NOTE = "mlflow.note.content"


@pytest.fixture
def uri(tmp_path, monkeypatch) -> str:
    monkeypatch.chdir(tmp_path)
    return new_database(tmp_path)


def publish(run, uri):
    return Projection(run.url, uri).publish()


def copy_of(run, root):
    shutil.copytree(run.root, root)
    return ScriptedRun(root)


def test_a_user_s_text_and_name_stay(tmp_path, uri):
    run, client = ScriptedRun(tmp_path / "runs"), client_of(uri)
    run.launch().train(5).preempt()
    projection = Projection(run.url, uri)
    run_id = projection.publish()
    assert shown(uri).name == f"❚❚ {run.id} (preempted)"
    client.set_tag(run_id, NOTE, f"Before.\n\n{client.get_run(run_id).data.tags[NOTE]}\n\n| a | table |\nAfter.")
    attempt = run.launch(live=True).train(7)
    projection.publish()
    assert shown(uri).name == run.id and not client.get_run(run_id).info.end_time

    client.update_run(run_id, name="the good one")
    client.set_tag(shown(uri).attempts[1].id, NOTE, "Only mine.")
    attempt.preempt()
    projection.publish()
    parent = shown(uri)
    assert parent.description.startswith("[](#expmgr)![](get-artifact?")
    assert parent.description.endswith("\n\nBefore.\n\n| a | table |\nAfter.")
    assert parent.description.count("Open the timeline") == 1 and "was preempted at step 7" in parent.description
    assert parent.name == "the good one" and parent.attempts[1].description.endswith("\n\nOnly mine.")


def test_a_line_typed_anywhere_in_a_description_is_kept(tmp_path, uri):
    run, client = ScriptedRun(tmp_path / "runs"), client_of(uri)
    run.launch().train(10).preempt()
    run_id = publish(run, uri)
    lines = client.get_run(run_id).data.tags[NOTE].split("\n")
    notes = [f"| my note {number} |" for number in range(len(lines))]
    client.set_tag(run_id, NOTE, "\n".join(text for pair in zip(lines, notes, strict=True) for text in pair))
    for step in (20, 30):
        run.launch().train(step).preempt()
        publish(run, uri)
        description = client.get_run(run_id).data.tags[NOTE]
        assert [line for line in description.split("\n") if "my note" in line] == notes
        assert description.count("was preempted at step") == 1


def test_a_description_without_digests_is_kept_below_and_called_out_of_date(tmp_path, uri):
    run, client = ScriptedRun(tmp_path / "runs"), client_of(uri)
    run.launch().train(10).preempt()
    run_id = publish(run, uri)
    unsigned = re.sub(r"#expmgr-\w+", "#expmgr", client.get_run(run_id).data.tags[NOTE])
    client.set_tag(run_id, NOTE, unsigned.replace("\n\n", "\nTry a lower rate.\n", 1))
    run.launch().train(20).finish()
    publish(run, uri)
    description = client.get_run(run_id).data.tags[NOTE]
    ours, _, earlier = description.partition("It is out of date")
    assert "Try a lower rate." in earlier and "finished at step 20" in ours and "was preempted at step" not in ours
    publish(run, uri)
    assert client.get_run(run_id).data.tags[NOTE] == description


@pytest.mark.parametrize(
    "renamed", ["❚❚ the good one (preempted)", "preempted: the good one", "the good one (preempted)"]
)
def test_a_name_given_while_preempted_does_not_keep_that_state(tmp_path, uri, renamed):
    run = ScriptedRun(tmp_path / "runs")
    run.launch().train(5).preempt()
    client_of(uri).update_run(publish(run, uri), name=renamed)
    run.launch().train(7).end("interrupted")
    publish(run, uri)
    assert shown(uri).name == "❚❚ the good one (interrupted)"
    run.launch().train(9).finish()
    publish(run, uri)
    assert shown(uri).name == "the good one"


def test_every_statement_of_a_live_description_stays_true(tmp_path, uri):
    run = ScriptedRun(tmp_path / "runs")
    run.launch().train(5).preempt()
    attempt, texts = run.launch(live=True), set()
    for step in (7, 9):
        attempt.train(step)
        publish(run, uri)
        texts.add((shown(uri).description, shown(uri).attempts[1].description))
    attempt.finish()
    ((parent, child),) = texts
    assert "Attempt 2 started at" in parent and "from&nbsp;5" in child and "running" not in (parent + child).lower()


def test_a_live_run_s_history_page_keeps_up_between_events(tmp_path, uri, monkeypatch):
    monkeypatch.setattr(uploads, "_SHARE_FOR_FRESHNESS", math.inf)
    run = ScriptedRun(tmp_path / "runs")
    attempt, projection = run.launch(live=True), Projection(run.url, uri)
    for step in (12, 33):
        attempt.train(step).writer.journal.sync()
        page = artifacts(uri, projection.publish())["history.html"]
        assert f"<dt>Step</dt><dd>{step}</dd>" in page and "As of 20" in page
    attempt.finish()


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
def test_a_family_has_every_generation_and_what_each_fork_changed(tmp_path, uri, order):
    source = rough_night(tmp_path / "runs")
    fork = fork_of(source, name="forks")
    runs = source, fork, fork_of(fork, name="further", lr=0.5)
    for which in order:
        publish(runs[which], uri)
    remotes = [shown(uri, run.name) for run in runs]
    assert [each.name for each in remotes[1:]] == [f"lr=1e-05 @50 · fork {fork.id}", f"lr=0.5 @3 · fork {runs[2].id}"]
    for one in remotes:
        page = artifacts(uri, one.id)["history.html"]
        assert re.findall(r"--depth: (\d)\"", page) == ["0", "1", "2"] and "lr=1e-05" in page and "lr=0.5" in page
        for other in (each for each in remotes if each is not one):
            assert f"/runs/{other.id}" in page and f"/runs/{other.id}" in one.description.splitlines()[0]


@pytest.mark.slow
@pytest.mark.parametrize("middle", ["deleted", "never published"])
def test_a_fork_of_a_fork_keeps_its_sources_without_the_one_between(tmp_path, uri, middle):
    source = ScriptedRun(tmp_path / "runs")
    source.launch().train(5).finish()
    fork = fork_of(source, name="forks")
    further, source_id = fork_of(fork, name="further", lr=0.5), publish(source, uri)
    told = CliRunner().invoke(commands.app, ["show", further.url]).stdout
    assert re.findall(r"orked from .* of run (\S+)\.", told) == [f"forks/{fork.id}", f"demo/{source.id}"]
    if middle == "deleted":
        publish(fork, uri)
        Projection(fork.url, uri).remove()
        shutil.rmtree(fork.url)
    further_id = publish(further, uri)
    assert (
        f"Source: forks/{fork.id} ← [demo/{source.id}](#/experiments/1/runs/{source_id})"
        in shown(uri, "further").description
    )
    assert re.findall(r"--depth: (\d)\"", artifacts(uri, further_id)["history.html"]) == ["0", "1", "2"]
    assert (further_id in shown(uri).description) == (middle == "deleted")


@pytest.mark.slow
def test_a_run_stays_in_its_renamed_experiment_until_the_config_names_another(tmp_path, uri):
    run, client = ScriptedRun(tmp_path / "runs"), client_of(uri)
    run.launch().train(5).preempt()
    run_id = publish(run, uri)
    client.rename_experiment(shown(uri).experiment, "renamed")
    run.launch().train(7).preempt()
    assert publish(run, uri) == run_id and client.get_experiment_by_name("demo") is None
    other_id = publish(ScriptedRun(tmp_path / "runs", seed=1), uri)  # which takes the old name
    assert publish(run, uri) == run_id and shown(uri).id == other_id and len(shown(uri, "renamed").attempts) == 2

    client.rename_experiment(shown(uri).experiment, "spare")
    client.rename_experiment(shown(uri, "renamed").experiment, "demo")
    run.launch(config={"mlflow": {"experiment": "chosen"}}).train(9).finish()
    moved_id = publish(run, uri)
    client.rename_experiment(shown(uri, "chosen").experiment, "final")
    assert publish(run, uri) == moved_id != run_id and Projection(run.url, uri).remove() == moved_id


def test_the_line_about_a_deleted_experiment_ends_with_a_command_that_restores_it(tmp_path, uri, monkeypatch):
    run = ScriptedRun(tmp_path / "my runs")
    run.launch().train(5).preempt()
    run_id = publish(run, "sqlite:///mlflow.db")
    client_of(uri).delete_experiment(shown(uri).experiment)
    run.launch().train(9).finish()
    failed = CliRunner().invoke(commands.app, ["sync", run.url, "--tracking-uri", "sqlite:///mlflow.db"])
    (line,) = failed.output.splitlines()
    monkeypatch.chdir(run.root)  # from anywhere
    assert CliRunner().invoke(commands.app, shlex.split(line.partition("catch up: expmgr ")[2])).exit_code == 0
    assert (failed.exit_code, shown(uri).id, shown(uri).status) == (1, run_id, "FINISHED")


def test_a_slow_publisher_does_not_leave_an_older_state_behind(tmp_path, uri, monkeypatch):
    run, plain = ScriptedRun(tmp_path / "runs"), remote.update
    attempt = run.launch(live=True).train(5)

    def overtaken(*arguments):
        monkeypatch.setattr(remote, "update", plain)
        attempt.finish()
        publish(run, uri)
        plain(*arguments)

    monkeypatch.setattr(remote, "update", overtaken)
    publish(run, uri)
    assert [each.tags.get("expmgr.outcome", each.status) for each in (shown(uri), *shown(uri).attempts)] == [
        "FINISHED",
        "finished",
    ]


def test_a_restored_run_outlives_its_stand_ins(tmp_path, uri):
    run, client = rough_night(tmp_path / "runs"), client_of(uri)
    first, before = publish(run, uri), shown(uri)
    for _ in range(4):
        client.delete_run(first)
        assert publish(run, uri) != first
        client.restore_run(first)
        assert publish(run, uri) == first
    assert shown(uri) == before


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
@pytest.mark.parametrize("copied", ["between attempts", "while it trained"])
def test_copies_that_went_on_differently_are_two_runs(tmp_path, uri, order, copied):
    one = ScriptedRun(tmp_path / "a")
    attempt = one.launch().train(5).save()
    if copied == "between attempts":
        attempt.end("preempted")
    publish(one, uri)
    other = copy_of(one, tmp_path / "b")
    (attempt if copied == "while it trained" else one.launch()).train(9).finish()
    other.launch().train(12, lambda _: {"loss": 100.0}).finish()
    ids = [publish((one, other)[which], uri) for which in order * 2]
    assert ids[:2] == ids[2:] and len(all_shown(uri, "demo")) == 2
    for each in all_shown(uri, "demo"):
        folder = open_folder(each.tags["expmgr.path"])
        assert each.curve("loss") == [point[:2] for point in folder.metrics()["loss"]]
        assert len(each.attempts) == len(folder.attempts)


def test_a_moved_folder_goes_on_and_a_stale_copy_changes_nothing(tmp_path, uri):
    run = ScriptedRun(tmp_path / "a")
    run.launch().train(5).preempt()
    run_id, moved = publish(run, uri), copy_of(run, tmp_path / "b")
    moved.launch().train(9).finish()
    assert publish(moved, uri) == run_id
    before = shown(uri)
    assert publish(run, uri) == run_id and shown(uri) == before and before.status == "FINISHED"
    assert Projection(run.url, uri).remove() is None and shown(uri) == before


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_a_fork_and_its_source_link_to_each_other_on_the_first_line(tmp_path, uri, order):
    source = rough_night(tmp_path / "runs")
    fork = fork_of(source, tmp_path / "elsewhere", "forks")
    for which in order:
        publish((source, fork)[which], uri)
    above, below = shown(uri), shown(uri, "forks")
    for one, other in ((above, below), (below, above)):
        assert f"(#/experiments/{other.experiment}/runs/{other.id})" in one.description.splitlines()[0]
    assert f">forks/{fork.id}</a> fork at step 50" in artifacts(uri, above.id)["history.html"]
    assert f">demo/{source.id}</a> source" in artifacts(uri, below.id)["history.html"]


def test_a_source_that_is_training_learns_of_its_fork(tmp_path, uri):
    source = ScriptedRun(tmp_path / "runs")
    attempt, projection = source.launch(live=True).train(3).save(), Projection(source.url, uri)
    projection.publish()
    fork_id = publish(fork_of(source, name="forks"), uri)
    projection.publish()
    assert fork_id in shown(uri).description
    attempt.finish()


def test_a_fork_s_params_are_those_in_effect(tmp_path, uri):
    run = ScriptedRun(tmp_path / "runs", origin=Origin("source.ckpt", "all", "digest"))
    publish(run, uri)
    run.launch().event("in_effect", settings={"model.lr": 0.5}).train(2).finish()
    publish(run, uri)
    assert shown(uri).params["model.lr"] == "0.5" and "model.lr is 0.5 instead of 0.001" in shown(uri).description


def test_a_failure_leads_the_description_and_the_source_is_whole(tmp_path, uri):
    run = ScriptedRun(tmp_path / "runs", mlflow={"experiment": "/Users/me/demo"})
    run.launch().train(5).preempt()
    run.launch(command=["python", "src/train.py", "data=/a/b"]).train(10).save().train(12).end("failed", "It broke")
    publish(run, uri)
    parent = shown(uri, "/Users/me/demo")
    _, first, error, _, _, newest = [line for line in parent.description.splitlines() if line][:6]
    assert "failed at step 12" in first and error == "**Error:** It broke" and newest.startswith("| [2]")
    assert (parent.name, parent.tags["expmgr.command"]) == (run.id, "python src/train.py data=/a/b")
    assert "/" not in parent.tags["mlflow.source.name"]


def test_results_and_replaced_files_arrive_once(tmp_path, uri):
    run, file = rough_night(tmp_path / "runs"), tmp_path / "file"
    record_result(run.spec.storage, "test", 50, 1, {"accuracy": 0.5})
    for text in ("one", "two", "three"):
        file.write_text(text)
        save_artifact(run.spec.storage, "deep/note.txt", file)
        run_id = Projection(run.url, uri, thorough=False).publish()
        assert artifacts(uri, run_id)["deep/note.txt"] == text
    assert shown(uri).curve("accuracy") == [(50, 0.5)]


def test_a_curve_that_shares_its_name_with_a_result_is_not_downloaded_at_each_poll(tmp_path, uri, monkeypatch):
    run, client = ScriptedRun(tmp_path / "runs"), type(client_of(uri))
    attempt = run.launch(live=True).train(3)
    record_result(run.spec.storage, "validate", 100, 1, {"loss": 0.5})
    projection, asked, plain = Projection(run.url, uri), [], client.get_metric_history
    monkeypatch.setattr(client, "get_metric_history", lambda *args: asked.append(args[-1]) or plain(*args))
    for step in (4, 5, 6):
        projection.publish()
        attempt.train(step)
    attempt.finish()
    projection.publish()
    assert asked == ["loss"]
    assert [step for step, _ in shown(uri).curve("loss")] == [1, 2, 3, 4, 5, 6, 100]


@pytest.mark.parametrize(
    ("location", "fix"), [("mlflow-artifacts:/7", "server's address"), ("mlflow.db/x", "write access")]
)
def test_status_and_metrics_do_not_wait_for_artifacts(tmp_path, uri, monkeypatch, location, fix):
    client_of(uri).create_experiment("demo", location)
    projection = Projection(rough_night(tmp_path / "runs").url, uri)
    with pytest.raises(ExpmgrError, match=fix):
        projection.publish()
    assert (shown(uri).status, len(shown(uri).curve("loss"))) == ("FINISHED", 50)

    read, plain = [], JournalReader._fetch
    monkeypatch.setattr(JournalReader, "_fetch", lambda reader, names: read.extend(names) or plain(reader, names))
    with pytest.raises(ExpmgrError, match=fix):
        projection.publish(wait=False)
    assert not read


def test_an_extended_run_that_is_published_late_is_one_run(tmp_path, uri):
    run = ScriptedRun(tmp_path / "runs")
    run.launch().train(3).finish()
    run.launch().train(6).finish()
    assert publish(run, uri) == publish(run, uri)
    assert [each.status for each in (shown(uri), *shown(uri).attempts)] == ["FINISHED"] * 3
