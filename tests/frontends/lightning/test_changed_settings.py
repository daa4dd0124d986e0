"""A resume keeps what a callback has changed in the trainer, as StochasticWeightAveraging does with its length."""

from functools import reduce

import lightning
import pytest
from lightning.pytorch.callbacks import EarlyStopping, StochasticWeightAveraging

import expmgr
from tests.helpers import tiny
from tests.helpers.harness import assert_same_run
from tests.helpers.in_process import after_stops, attempt, plain
from tests.helpers.tiers import slow_except

pytestmark = pytest.mark.filterwarnings("ignore")

SMALL = plain(data={"size": 12})  # three batches in an epoch


def averaging(*others):
    return {"callbacks": lambda: [StochasticWeightAveraging(0.01, 2, annealing_epochs=2), *others], "max_epochs": 3}


@pytest.mark.parametrize("trouble", ["batch:7=SIGTERM", "batch:8=SIGTERM", "val:9=raise", "batch:10=raise"])
def test_weight_averaging_around_the_epoch_that_it_adds(tmp_path, trouble):
    with pytest.raises((expmgr.Preempted, RuntimeError)):
        attempt(tmp_path / "stopped", SMALL, trouble, **averaging())
    run = attempt(tmp_path / "stopped", SMALL, **averaging())
    assert (len(run.attempts), run.steps_lost) == (2, 0)
    assert_same_run(run, attempt(tmp_path / "undisturbed", SMALL, **averaging()))


def test_it_hides_no_missing_callback(tmp_path):
    with pytest.raises(expmgr.Preempted):
        attempt(tmp_path, SMALL, "batch:4=SIGTERM", **averaging(EarlyStopping("val_loss")))
    with pytest.raises(expmgr.ExpmgrError, match="EarlyStopping was an object with state"):
        attempt(tmp_path, SMALL, **averaging())


class Sets(lightning.Callback):
    """Sets the attribute at a path in the trainer, after the steps that are the keys of ``values``. 0 is the start."""

    def __init__(self, path, values):
        self.path, self.values = path, values

    def on_train_start(self, trainer, _):
        self.set(trainer, 0)

    def on_train_batch_end(self, trainer, *_):
        self.set(trainer, trainer.global_step)

    def set(self, trainer, step):
        if step in self.values:
            *owners, name = self.path.split(".")
            setattr(reduce(getattr, owners, trainer), name, self.values[step])


RELOADING, NO_SANITY = {"reload_dataloaders_every_n_epochs": 1}, {"num_sanity_val_steps": 0}
CHANGES = {
    "more epochs": ("fit_loop.max_epochs", {2: 4}, {"max_epochs": 1}),
    "fewer epochs": ("fit_loop.max_epochs", {7: 1}, {}),
    "clipping": ("gradient_clip_val", {3: 0.01}, {}),
    "clipping as it was built": ("gradient_clip_val", {0: 0.01, 3: None}, {}),
    "accumulation": ("accumulate_grad_batches", {3: 2}, {}),
    "rarer validation": ("check_val_every_n_epoch", {3: 2}, {}),
    "validation after a warm-up": ("limit_val_batches", {0: 0, 3: 1.0}, {}),
    "more validation": ("val_check_batch", {3: 1}, {}),
    "shorter epochs": ("limit_train_batches", {3: 2}, RELOADING),
    "shorter epochs that are never built": ("limit_train_batches", {3: 2}, {}),
    "another interval": ("val_check_interval", {3: 2}, RELOADING),
    "a first validation that is shorter": ("limit_val_batches", {2: 1}, {"check_val_every_n_epoch": 2, **NO_SANITY}),
    "shorter validations": ("limit_val_batches", {4: 1}, RELOADING),
}


@pytest.mark.parametrize("name", slow_except(CHANGES, "more epochs", "fewer epochs", "shorter epochs"))
def test_a_setting_that_training_has_changed_is_restored(tmp_path, name):
    path, values, trainer = CHANGES[name]
    options = {"callbacks": lambda: [Sets(path, values)], "max_epochs": 4} | trainer
    run = after_stops(tmp_path / "stopped", SMALL, ["batch:3", "batch:6"], **options)
    assert [each.proof for each in run.attempts] == [None, "exact", "exact"]
    assert_same_run(run, attempt(tmp_path / "undisturbed", SMALL, **options))


@pytest.mark.parametrize(
    "options",
    [averaging(), {"callbacks": lambda: [Sets("fit_loop.max_epochs", {2: 3})], "max_epochs": 1}],
    ids=["averaging", "more epochs"],
)
def test_a_finished_run_is_loaded_with_its_last_length(tmp_path, options):
    model = []

    def build():
        model.append(tiny.Model())
        return model[-1], {"datamodule": tiny.Data(size=12)}

    first, second = (attempt(tmp_path, build, **options) for _ in range(2))
    assert (second.id, len(second.attempts)) == (first.id, 1)
    assert [each.trainer.max_epochs for each in model] == [3, 3]
