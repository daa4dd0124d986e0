"""Attempts within the test's own process, for the tests that need hundreds. The signals are still real."""

import os
from unittest import mock

import pytest

import expmgr
from tests.helpers import entry_points, tiny, trouble  # noqa: F401

TRAINER = {"accelerator": "cpu", "max_epochs": 3, "log_every_n_steps": 1}
TRAIN_ON = {"resume": {"on_mismatch": "warn"}}


def plain(**options):
    return lambda: (tiny.Model(**options.get("model", {})), {"datamodule": tiny.Data(**options.get("data", {}))})


def attempt(root, build, ordered="", callbacks=tuple, settings=None, **trainer):
    """One launch of a script. ``build`` returns the model, and fit's data arguments."""
    trouble.reset()
    manager = expmgr.ExperimentManager("test", root=root, seed=7, **{"mlflow": {"enabled": False}} | (settings or {}))
    with mock.patch.dict(os.environ, TROUBLE=ordered):
        model, data = build()
        manager.fit(manager.trainer(callbacks=[tiny.Witness(), *callbacks()], **TRAINER | trainer), model, **data)
    return manager.run


def after_stops(root, build, stops, **options):
    """The finished run that was preempted once at each of the points."""
    for point in stops:
        with pytest.raises(expmgr.Preempted):
            attempt(root, build, f"{point}=SIGTERM", **options)
    return attempt(root, build, **options)
