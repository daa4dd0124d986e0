import pytest

from expmgr.config.schema import CheckpointConfig, KeepConfig
from expmgr.engine.save_policy import SaveContext, is_among_best, is_due
from expmgr.runs.format.manifest import Manifest

QUIET = SaveContext(previous_step=6, step=7, has_checkpoint=True, saving=False, failures=0, waited=4.0, interval=60.0)
CONFIG = CheckpointConfig(every_steps=10, keep=KeepConfig(every_steps=25))


@pytest.mark.parametrize(
    ("change", "due"),
    [
        ({}, False),
        ({"has_checkpoint": False}, True),
        ({"waited": 60}, True),
        ({"waited": 1e6, "interval": None}, False),
        ({"waited": 60, "saving": True}, False),
        ({"previous_step": 9, "step": 10, "saving": True}, True),
        ({"previous_step": 9, "step": 11}, True),
        ({"previous_step": 10, "step": 10}, False),
        ({"previous_step": 24, "step": 25}, True),
        ({"failures": 1, "has_checkpoint": False}, False),
        ({"failures": 1, "waited": 5}, True),
        ({"failures": 2, "waited": 29}, False),
        ({"failures": 2, "waited": 30}, True),
    ],
)
def test_when_a_save_is_due(change, due):
    assert is_due(CONFIG, QUIET._replace(**change)) is due


@pytest.mark.parametrize(("score", "best"), [(0.1, True), (0.25, True), (0.3, False), (float("nan"), False)])
def test_a_candidate_must_beat_a_rival_that_is_counted_once(score, best):
    def scored(step, value):
        return Manifest("uid", step, 1, metrics={"loss": value}, scored=True)

    rivals = [scored(1, 0.2), scored(1, 0.2), scored(2, 0.3)]
    assert is_among_best(KeepConfig(best=2, monitor="loss"), rivals, scored(3, score)) is best
