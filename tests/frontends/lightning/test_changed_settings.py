"""A resume keeps what a callback has changed in the trainer, as StochasticWeightAveraging does with its length."""

import lightning
import pytest
from lightning.pytorch.callbacks import EarlyStopping, StochasticWeightAveraging

import expmgr
from tests.helpers.harness import assert_same_run
from tests.helpers.in_process import after_stops, attempt, plain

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


def test_its_finished_run_is_loaded(tmp_path):
    first, second = (attempt(tmp_path, SMALL, **averaging()) for _ in range(2))
    assert (second.id, len(second.attempts)) == (first.id, 1)


def test_it_hides_no_missing_callback(tmp_path):
    with pytest.raises(expmgr.Preempted):
        attempt(tmp_path, SMALL, "batch:4=SIGTERM", **averaging(EarlyStopping("val_loss")))
    with pytest.raises(expmgr.ExpmgrError, match="EarlyStopping was an object with state"):
        attempt(tmp_path, SMALL, **averaging())


class Lengthens(lightning.Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 2:
            trainer.fit_loop.max_epochs = 3


@pytest.mark.parametrize("point", ["batch:1", "batch:4"])
def test_a_length_that_training_has_set_is_restored(tmp_path, point):
    options = {"callbacks": lambda: [Lengthens()], "max_epochs": 1}
    run = after_stops(tmp_path / "stopped", SMALL, [point], **options)
    assert (run.step, run.attempts[1].proof) == (9, "exact")
    assert_same_run(run, attempt(tmp_path / "undisturbed", SMALL, **options))


class Sets(lightning.Callback):
    def __init__(self, name, value):
        self.name, self.value = name, value

    def on_train_epoch_end(self, trainer, _):
        if trainer.current_epoch == 0:
            setattr(trainer, self.name, self.value)


@pytest.mark.parametrize(
    "setting",
    [
        ("gradient_clip_val", 0.01),
        ("accumulate_grad_batches", 2),
        ("check_val_every_n_epoch", 2),
        ("limit_val_batches", 0),
    ],
    ids=lambda setting: setting[0],
)
def test_a_setting_that_training_has_changed_is_restored(tmp_path, setting):
    options = {"callbacks": lambda: [Sets(*setting)], "max_epochs": 4}
    run = after_stops(tmp_path / "stopped", SMALL, ["batch:4", "batch:8"], **options)
    assert_same_run(run, attempt(tmp_path / "undisturbed", SMALL, **options))
