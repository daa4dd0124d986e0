"""A Lightning on which an override would do nothing is refused."""

import inspect
import pkgutil
from functools import partialmethod

import lightning
import pytest
from lightning.pytorch.loops.training_epoch_loop import _TrainingEpochLoop
from lightning.pytorch.utilities import CombinedLoader

import expmgr
from expmgr.frontends.lightning import children, evaluation, fit, loops, own_loggers, restoring, versions
from expmgr.frontends.releases import missing_names
from tests.helpers.in_process import attempt, plain
from tests.helpers.private_names import private_names_in

MIXINS = {
    "_FitLoop": [loops._DrivenFitLoop],
    "_TrainingEpochLoop": [loops._DrivenEpochLoop],
    "_EvaluationLoop": [loops._DrivenValidationLoop],
    "_LoggerConnector": [loops._DrivenLogging],
    "_CheckpointConnector": [restoring.RunCheckpoints, evaluation._NotingTheStep],
    "_SignalConnector": [fit._NoSignals],
    "_SubprocessScriptLauncher": [children.Launcher],
    "ExperimentWriter": [own_loggers._ContinuedCsv],
}
OUR_OWN = {
    *("_skip_batches", "first_checkpoint", "load_deferred_weights", "load_late", "load_again", "unmasked_checkpoint"),
    *("_restoring", "_fitting", "_for_lightning", "_load_into_shards", "_may_defer_weights", "_has_start_hooks"),
}
PYTHONS = {"__annotate_func__"}  # which 3.14 adds to a class with annotations
TABLES = [versions.PRIVATE_NAMES, *versions._LATER_NAMES.values()]


@pytest.mark.parametrize("kind", MIXINS)
def test_every_override_is_checked(kind):
    members = (member for mixin in MIXINS[kind] for member in vars(mixin).items())
    defined = {name for name, item in members if inspect.isfunction(item) or isinstance(item, property)}
    checked = " ".join(names for table in TABLES for owner, names in table.items() if owner.endswith(f":{kind}"))
    assert defined - OUR_OWN - PYTHONS <= set(checked.split())


def test_every_private_name_that_is_used_is_checked():
    of_hydra, of_torch = {"_args_", "_convert_", "_partial_", "_target_"}, {"_modules", "_orig", "_orig_mod"}
    our_own = {"_fields", "_folder", "_follows_seed", "_names_itself", "_section"}
    used = private_names_in(expmgr.frontends.lightning, leaving_out="versions.py")
    assert not used - checked_names() - of_hydra - of_torch - our_own


def checked_names():
    owners = [(owner.partition(":")[2], names) for table in TABLES for owner, names in table.items()]
    return {name for kind, names in owners for name in (kind, *names.split())}


@pytest.mark.parametrize(
    ("owner", "removed", "missing"),
    [
        ("utilities.combined_loader:CombinedLoader", "_load_state_dicts", "CombinedLoader._load_state_dicts"),
        ("loops.fit_loop", "_parse_num_batches", "fit_loop._parse_num_batches"),
    ],
)
def test_a_method_or_a_function_outside_the_loops_is_missed(monkeypatch, owner, removed, missing):
    trainer = lightning.Trainer(logger=False)
    monkeypatch.delattr(pkgutil.resolve_name(f"lightning.pytorch.{owner}"), removed)
    with pytest.raises(expmgr.ExpmgrError, match=missing):
        versions.refuse_unknown_lightning(trainer)


def test_an_attribute_that_no_method_assigns_is_missed():
    assert missing_names({"lightning.pytorch:Trainer": "_signal_connector _gone"}) == ["Trainer._gone"]


def test_a_constructor_that_the_script_has_wrapped_hides_no_attribute(monkeypatch):
    for kind in (lightning.Trainer, CombinedLoader, _TrainingEpochLoop):
        monkeypatch.setattr(kind, "__init__", partialmethod(kind.__init__))
    assert versions.refuse_unknown_lightning(lightning.Trainer(logger=False)) is None


def test_a_name_that_is_gone_is_refused_before_anything_is_written(tmp_path, monkeypatch):
    monkeypatch.delattr(_TrainingEpochLoop, "on_advance_end")
    with pytest.raises(expmgr.ExpmgrError, match=r"lacks _TrainingEpochLoop\.on_advance_end.* 2\.4 to 2\.6"):
        attempt(tmp_path, plain())
    assert not list(tmp_path.rglob("run.json"))


@pytest.mark.parametrize("version", ["2.3.3", "2.7.0rc1"])
def test_a_release_that_is_not_tested_is_refused(tmp_path, monkeypatch, version):
    monkeypatch.setattr(lightning.pytorch, "__version__", version)
    with pytest.raises(expmgr.ExpmgrError, match=f"lightning {version} .* from 2.4 to 2.6"):
        attempt(tmp_path, plain())
