import lightning

from tests.helpers.in_process import after_stops, plain


def test_the_bar_of_a_run_bounded_by_steps_counts_batches_through_a_resume(tmp_path):
    shown = []

    class Reader(lightning.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, index):
            bar = trainer.progress_bar_callback.train_progress_bar
            shown.append((bar.description.strip(), index + 1, bar.total))

    limits = {"max_epochs": None, "max_steps": 5, "accumulate_grad_batches": 2, "limit_train_batches": 6}
    after_stops(tmp_path, plain(), ["step:3"], callbacks=lambda: [Reader()], enable_progress_bar=True, **limits)
    assert shown == [("Epoch 0", n, 6) for n in range(1, 7)] + [("Epoch 1", n, 4) for n in range(1, 5)]
