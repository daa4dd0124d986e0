"""MLflow's pages in a real browser, 1280 px wide."""

import re
import shutil

import pytest

from expmgr.tracking.projection import Projection
from tests.helpers.mlflow_stores import all_shown, new_database, running_mlflow, shown
from tests.helpers.scripted_runs import HOSTILE, ScriptedRun, fork_of, hostile_run, rough_night
from tests.helpers.servers import require

pytestmark = [pytest.mark.system, pytest.mark.xdist_group("browser")]

LONG_HOST = "gke-training-cluster-spot-a100-pool-5f8c9d7b-x2kq.europe-west4-a.c.project.internal"
# The words that a line break has cut in two.
BROKEN_WORDS = """element => {
    const walker = document.createTreeWalker(element, NodeFilter.SHOW_TEXT), broken = []
    while (walker.nextNode()) for (const word of walker.currentNode.data.matchAll(/\\w+/g)) {
        const range = new Range()
        range.setStart(walker.currentNode, word.index), range.setEnd(walker.currentNode, word.index + word[0].length)
        if (range.getClientRects().length > 1) broken.push(word[0])
    }
    return broken
}"""
LINES = """element => {
    const range = new Range()
    range.selectNodeContents(element)
    return new Set([...range.getClientRects()].map(box => Math.round(box.bottom))).size
}"""


class Site:
    def __init__(self, folder, port, context):
        self.store, self.address, self.context = f"sqlite:///{folder}/mlflow.db", f"http://127.0.0.1:{port}", context
        self.page = context.new_page()

    def publish(self, *runs):
        """Into the server's database and not through it, as training does before `mlflow ui` is started."""
        return [Projection(run.url, self.store).publish() for run in runs][-1]

    def open(self, name, path):
        self.page.goto(f"{self.address}/#/experiments/{all_shown(self.store, name)[0].experiment}/{path}")
        return self.page

    def follow(self, link, **how):
        with self.context.expect_page() as opened:
            link.click(**how)
        return opened.value


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    require("chromium")
    from playwright.sync_api import sync_playwright

    folder = tmp_path_factory.mktemp("mlflow")
    new_database(folder)
    offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with running_mlflow(folder) as port, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=offline)
        context = browser.new_context(viewport={"width": 1280, "height": 800})
        context.set_default_timeout(120_000)
        context.route(re.compile(r"/ajax-api/.*/assistant/"), lambda route: route.abort())  # it probes other ports
        yield folder, port, context
        browser.close()


@pytest.fixture
def site(server, monkeypatch):
    monkeypatch.chdir(server[0])
    yield Site(*server)
    for page in server[2].pages:
        page.close()


@pytest.fixture
def expect():
    from playwright.sync_api import expect

    expect.set_options(timeout=120_000)
    return expect


def test_the_history_and_the_family_are_found_from_the_run_s_page(tmp_path, site, expect):
    night = rough_night(tmp_path, "night")
    fork = fork_of(night, name="night")
    further = fork_of(fork, name="night", lr=0.5)
    further_id = site.publish(night, fork, further)
    page = site.open("night", "runs?workflowType=machine_learning")
    expect(page.get_by_role("link", name=f"fork lr=0.5 · {further.id}")).to_be_visible()
    page.get_by_role("link", name=night.id, exact=True).click()
    expect(page.get_by_text("Attempt 3 finished at step 50. Until then: 1 preemption, 7 steps lost")).to_be_visible()
    table = page.locator("table", has_text="Outcome")
    expect(table.locator("tbody tr")).to_contain_text(["finished", "lost", "preempted"])
    expect(page.get_by_text("Attempt 2. Resumed from step-000000020-a0001")).to_have_count(1)

    history = site.follow(page.get_by_role("link", name="Open the timeline")).frame_locator("iframe")
    expect(history.locator("#timeline .line-redone")).to_have_count(1)
    expect(history.locator("#attempts .badge")).to_have_text(["preempted", "lost", "finished"])
    expect(history.locator("#as-of")).to_be_visible()
    for wide in history.locator(".wide").all():
        assert wide.evaluate("box => box.scrollWidth <= box.clientWidth") and not wide.evaluate(BROKEN_WORDS)
    relative = site.follow(history.get_by_role("link", name=f"night/{further.id}"), modifiers=["Control"])
    expect(relative).to_have_url(re.compile(further_id))
    expect(relative.get_by_role("link", name=night.id, exact=True)).to_be_visible()


def test_a_click_on_the_loss_shows_the_loss(tmp_path, site, expect):
    run = ScriptedRun(tmp_path, "curves")
    run.launch().train(20, lambda step: {"train_loss": 1 / step}).preempt()
    page = site.open("curves", f"runs/{site.publish(run)}")
    page.get_by_role("link", name="train_loss").click()
    expect(page.get_by_role("heading", name="train_loss")).to_be_in_viewport()
    expect(page.get_by_text("goodput")).to_have_count(0)


def test_the_table_shows_that_a_sweep_s_job_is_preempted(tmp_path, site, expect):
    run = ScriptedRun(tmp_path, "sweep")
    run.launch(sweep="s", swept={"model.lr": "0.0003"}).train(5).preempt()
    site.publish(run)
    name = site.open("sweep", "runs?workflowType=machine_learning").get_by_role("link", name=run.id).first
    expect(name).to_have_text(f"preempted: lr=0.0003 · {run.id}")


def test_an_editor_that_outlasts_the_attempt_contradicts_nothing(tmp_path, site, expect):
    run = ScriptedRun(tmp_path, "edited")
    attempt = run.launch(live=True).train(4)
    page = site.open("edited", f"runs/{site.publish(run)}")
    page.get_by_role("button", name="Edit description").click()
    attempt.train(6).end("interrupted")
    site.publish(run)
    editor = page.locator("textarea").first
    editor.fill(f"My note.\n\nAnd another.\n\nAnd a third.\n\n{editor.input_value()}")
    with page.expect_response(re.compile("set-tag")):
        page.get_by_role("button", name="Save").click()
    saved = shown(site.store, "edited")
    assert saved.status == "KILLED" and "My note." in saved.description and "running" not in saved.description.lower()

    site.publish(run)
    page.reload()
    expect(site.follow(page.get_by_role("link", name="Open the timeline")).locator("iframe")).to_be_visible()


def test_the_table_of_attempts_holds_long_hosts_and_markup(tmp_path, site, expect):
    run = ScriptedRun(tmp_path, "pods")
    for step in (10, 20):
        run.launch(host=LONG_HOST, job_id="4711").event("audit", checked=1200, differs=[]).train(step).preempt()
    table = site.open("pods", f"runs/{site.publish(run)}").locator("table", has_text="Outcome")
    expect(table).to_contain_text("x2kq, job 4711")
    assert not table.evaluate(BROKEN_WORDS)
    for cell in table.locator("td:not(:last-child)").all():  # each is one line, which ends with a wide space
        assert cell.evaluate(LINES) <= 1
    assert table.evaluate("table => table.offsetWidth <= table.parentElement.offsetWidth")

    hostile = hostile_run(tmp_path)
    page = site.open(hostile.name, f"runs/{site.publish(hostile)}")
    expect(page.get_by_text(HOSTILE.removesuffix("\x1b[31m")).first).to_be_visible()
    expect(table.locator("td *")).to_have_count(1)  # the link to the attempt
