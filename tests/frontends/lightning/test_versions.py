"""A Lightning on which an override would do nothing is refused."""

import inspect
import pkgutil

import lightning
import pytest
from lightning.pytorch.loops.training_epoch_loop import _TrainingEpochLoop

import expmgr
from expmgr.frontends.lightning import connectors, evaluation, loops, own_loggers, versions
from tests.helpers.in_process import attempt, plain
from tests.helpers.private_names import private_names_in

MIXINS = {
    "fit_loop": loops._DrivenFitLoop,
    "fit_loop.epoch_loop": loops._DrivenEpochLoop,
    "fit_loop.epoch_loop.val_loop": loops._DrivenValidationLoop,
    "_logger_connector": loops._DrivenLogging,
    "_checkpoint_connector": connectors.RunCheckpoints,
    "_signal_connector": connectors._NoSignals,
}
OUR_OWN = {"_skip_batches", "_perhaps_too_early", "load_deferred_weights", "restore_late", "restore_again"}
PYTHONS = {"__annotate_func__"}  # which 3.14 adds to a class with annotations


@pytest.mark.parametrize("owner", MIXINS)
def test_every_override_is_checked(owner):
    defined = {
        name for name, item in vars(MIXINS[owner]).items() if inspect.isfunction(item) or isinstance(item, property)
    }
    later = {name for place, name in versions._LATER_NAMES.values() if place == owner}
    assert defined - OUR_OWN - PYTHONS <= {*versions.PRIVATE_NAMES[owner].split(), *later}


@pytest.mark.parametrize("mixin", [connectors._Launcher, evaluation._NotingTheStep, own_loggers._ContinuedCsv])
def test_every_other_override_is_checked(mixin):
    assert {name for name, item in vars(mixin).items() if inspect.isfunction(item)} - PYTHONS <= checked_names()


def test_every_private_name_that_is_used_is_checked():
    of_hydra, of_torch = {"_args_", "_convert_", "_partial_", "_target_"}, {"_modules", "_orig", "_orig_mod"}
    our_own = {"_fields", "_folder", "_follows_seed", "_names_itself", "_section"}
    used = private_names_in(expmgr.frontends.lightning, leaving_out="versions.py")
    assert not used - checked_names() - of_hydra - of_torch - our_own


def checked_names():
    listed = " ".join([*versions.PRIVATE_NAMES.values(), *versions.OTHER_NAMES.values()]).split()
    classes = (owner.partition(":")[2] for owner in versions.OTHER_NAMES)
    return {*listed, *classes, *versions.PRIVATE_NAMES, *(name for _, name in versions._LATER_NAMES.values())}


@pytest.mark.parametrize(
    ("owner", "removed", "missing"),
    [
        ("utilities.combined_loader:CombinedLoader", "_load_state_dicts", "CombinedLoader._load_state_dicts"),
        ("utilities.combined_loader:CombinedLoader", "__init__", "CombinedLoader._mode"),
        ("loops.fit_loop", "_parse_num_batches", "fit_loop._parse_num_batches"),
    ],
)
def test_a_method_an_attribute_or_a_function_outside_the_loops_is_missed(monkeypatch, owner, removed, missing):
    trainer = lightning.Trainer(logger=False)
    monkeypatch.delattr(pkgutil.resolve_name(f"lightning.pytorch.{owner}"), removed)
    with pytest.raises(expmgr.ExpmgrError, match=missing):
        versions.refuse_unknown_lightning(trainer)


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
