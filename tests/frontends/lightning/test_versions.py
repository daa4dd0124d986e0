"""A Lightning on which an override would do nothing is refused."""

import inspect

import lightning
import pytest
from lightning.pytorch.loops.training_epoch_loop import _TrainingEpochLoop

import expmgr
from expmgr.frontends.lightning import connectors, loops, versions
from tests.helpers.in_process import attempt, plain

MIXINS = {
    "fit_loop": loops._DrivenFitLoop,
    "fit_loop.epoch_loop": loops._DrivenEpochLoop,
    "fit_loop.epoch_loop.val_loop": loops._DrivenValidationLoop,
    "_logger_connector": loops._DrivenLogging,
    "_checkpoint_connector": connectors.RunCheckpoints,
    "_signal_connector": connectors._NoSignals,
}
OUR_OWN = {"_skip_batches", "_perhaps_too_early", "load_deferred_weights", "restore_late", "restore_again"}


@pytest.mark.parametrize("owner", MIXINS)
def test_every_override_is_checked(owner):
    defined = {
        name for name, item in vars(MIXINS[owner]).items() if inspect.isfunction(item) or isinstance(item, property)
    }
    later = {name for place, name in versions._LATER_NAMES.values() if place == owner}
    assert defined - OUR_OWN <= {*versions.PRIVATE_NAMES[owner].split(), *later}


def test_a_name_that_is_gone_is_refused_before_anything_is_written(tmp_path, monkeypatch):
    monkeypatch.delattr(_TrainingEpochLoop, "on_advance_end")
    with pytest.raises(expmgr.ExpmgrError, match=r"lacks fit_loop\.epoch_loop\.on_advance_end.* 2\.4 to 2\.6"):
        attempt(tmp_path, plain())
    assert not list(tmp_path.rglob("run.json"))


@pytest.mark.parametrize("version", ["2.3.3", "2.7.0rc1"])
def test_a_release_that_is_not_tested_is_refused(tmp_path, monkeypatch, version):
    monkeypatch.setattr(lightning.pytorch, "__version__", version)
    with pytest.raises(expmgr.ExpmgrError, match=f"lightning {version} .* from 2.4 to 2.6"):
        attempt(tmp_path, plain())
