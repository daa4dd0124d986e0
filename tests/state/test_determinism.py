"""What an accelerator needs for bit-identical results, as far as that can be seen without one."""

import pytest
import torch
from torch import nn

from expmgr.state import determinism
from expmgr.state.modules import ModuleIndex
from expmgr.state.randomness import capture_rng, restore_rng
from tests.helpers.harness import TINY

CUDA, CPU = torch.device("cuda"), torch.device("cpu")


def test_the_layers_with_cudnns_own_dropout_are_found():
    index = ModuleIndex({"model": nn.Sequential(nn.LSTM(2, 2, 2, dropout=0.1), nn.GRU(2, 2, 2))})
    assert (index.with_cudnn_dropout(CUDA), index.with_cudnn_dropout(CPU)) == (["model.0"], [])


@pytest.mark.slow
def test_each_cause_is_named_where_it_applies_and_one_setting_removes_all(monkeypatch):
    plain, compiled = nn.Linear(2, 2), nn.Linear(2, 2)
    compiled.compile()

    def reason(model, device=CUDA):
        return determinism.why_kernels_may_differ(device, ModuleIndex({"": model}))

    assert reason(compiled, CPU) is None and reason(plain).startswith("with cuda's default kernels, even")
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    assert "kernels and cudnn.benchmark and Inductor's autotuning" in reason(compiled)
    with determinism.held():
        assert reason(compiled) is None
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.slow
def test_the_setting_is_on_in_training_and_names_no_other_run(lab):
    lab.train(trouble="step:2=SIGTERM", expect=75)
    (lab.folder / "telling.py").write_text(
        "import os, runpy, torch\n"
        "is_on = torch.are_deterministic_algorithms_enabled\n"
        "told = lambda *_: print('on', is_on(), os.getenv('CUBLAS_WORKSPACE_CONFIG'))\n"
        "from torch.optim.optimizer import register_optimizer_step_post_hook as register; register(told)\n"
        "runpy.run_module('expmgr.train', run_name='__main__')"
    )
    assert "on True :4096:8" in lab.python("telling.py", *TINY, "run.deterministic=true").wait(0).output
    assert [attempt.outcome for attempt in lab.run().attempts] == ["preempted", "finished"]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_the_generator_of_each_gpu_is_restored():
    state = capture_rng(CUDA)
    drawn = torch.rand(4, device="cuda:1")
    restore_rng(state, CUDA)
    assert torch.equal(torch.rand(4, device="cuda:1"), drawn)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cudnns_dropout_follows_a_restored_generator():
    layers, rows = nn.LSTM(8, 8, 2, dropout=0.5).cuda(), torch.ones(5, 3, 8, device="cuda")
    layers(rows)
    state, results = capture_rng(CUDA), []
    for _ in range(2):
        restore_rng(state, CUDA)
        results.append(layers(rows)[0])
    assert torch.equal(*results)
