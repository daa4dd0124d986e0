"""Attributes whose tie to the model, and not only their values, must come through a resume."""

import pytest

from tests.helpers import tiny
from tests.helpers.harness import assert_same_run
from tests.helpers.in_process import after_stops, attempt

pytestmark = pytest.mark.filterwarnings("ignore")


class Tied(tiny.Model):
    def training_step(self, batch):
        if self.global_step == 0:
            self.view, self.output_type = self.layers[0].weight.detach(), type("Output", (), {})
        return super().training_step(batch) * (1 + self.view.abs().mean().item())


def test_a_view_of_a_weight_follows_it_again_and_a_class_made_on_the_way_is_no_alarm(tmp_path):
    def build():
        return Tied(), {"datamodule": tiny.Data()}

    run = after_stops(tmp_path / "a", build, ["batch:2"], max_epochs=1)
    assert_same_run(run, attempt(tmp_path / "b", build, max_epochs=1))
    assert run.attempts[1].inexact == []
