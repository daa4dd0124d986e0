"""One attempt of a case: ``python -m tests.conformance.launch NAME``. With ``plain``, a training without expmgr.

Its points of trouble are ``batch:EPOCH.INDEX``, ``last_batch:EPOCH`` and ``epoch_end:EPOCH``.
"""

import sys

import lightning
import torch

import expmgr
from tests.conformance.catalog import CASES
from tests.helpers.trouble import reached

EPOCHS = 5


class Points(lightning.Callback):
    def __init__(self, epoch_starts=None):
        self.epoch_starts = epoch_starts

    def on_train_epoch_start(self, trainer, _):
        if self.epoch_starts:
            self.epoch_starts(trainer.current_epoch)

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        reached("batch", f"{trainer.current_epoch}.{batch_idx}")
        if trainer.is_last_batch:
            reached("last_batch", trainer.current_epoch)

    def on_train_epoch_end(self, trainer, _):
        reached("epoch_end", trainer.current_epoch)


def trainer_options(*callbacks):
    options = {"accelerator": "cpu", "max_epochs": EPOCHS, "log_every_n_steps": 1, "enable_progress_bar": False}
    return options | {"callbacks": list(callbacks)}


def fit(training, manager, ranks):
    options = trainer_options(*training.callbacks, Points(training.epoch_starts)) | training.trainer
    if ranks > 1:
        options |= {"devices": ranks, "strategy": "ddp"}
    arguments = training.model, training.train, training.validation
    if manager:
        manager.fit(manager.trainer(**options), *arguments)
    else:
        lightning.Trainer(logger=False, enable_checkpointing=False, **options).fit(*arguments)


def loop_by_hand(training, manager):
    model, optimizer = training.model, training.model.configure_optimizers()
    with manager.loop(model=model, optimizer=optimizer) as loop:
        for epoch in loop.epochs(EPOCHS):
            training.epoch_starts(epoch)
            for batch in loop.batches(training.train):
                reached("batch", f"{epoch}.{loop.batch_index}")
                loss = model.loss(batch)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                if loop.batch_index == 5:
                    reached("last_batch", epoch)
                loop.step(loss=loss)
            reached("epoch_end", epoch)


def main(name, plain=False):
    case, manager = CASES[name], None
    torch.manual_seed(7)
    # In the foreground, so that a kill finds the same checkpoint every time.
    settings = {"mlflow": {"enabled": False}, "checkpoint": {"every_steps": 7, "background": False}} | case.settings
    if case.builder.startswith("forecasters."):
        ours = expmgr.CheckpointCallback(
            name="conformance", root="runs", seed=7, **settings.pop("checkpoint"), **settings
        )
        case.build()(trainer_options(ours, expmgr.PreemptionCallback(), Points()))
        return
    if not plain:
        manager = expmgr.ExperimentManager("conformance", root="runs", seed=7, **settings)
    if case.hand_written and manager:
        loop_by_hand(case.build(), manager)
    else:
        fit(case.build(), manager, case.ranks)


if __name__ == "__main__":
    main(*sys.argv[1:])
