"""Each set-up that is usual on a GPU, stopped twice, ends with the weights of its undisturbed run."""

import os
import re
import signal

import pytest
import torch

from tests.helpers.harness import environments_for

FRONT_ENDS = ("lightning", "transformers", "loop")
SETUPS = ("bf16", "scaler", "fused", "compile", "graphs", "recompute", "out_of_memory", "ddp", "fsdp2")
ONE_GPU = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]}
NOT_ON_A_CPU = {(front_end, "graphs") for front_end in FRONT_ENDS} | {("transformers", s) for s in ("scaler", "fsdp2")}


@pytest.mark.parametrize("front_end", FRONT_ENDS)
@pytest.mark.parametrize("setup", SETUPS)
def test_resume(lab, setup, front_end):
    gpus = torch.cuda.device_count()
    if not gpus and (front_end, setup) in NOT_ON_A_CPU:
        pytest.skip("needs a GPU")
    is_distributed = setup in ("ddp", "fsdp2")

    def launch(root, expect, trouble="", **variables):
        # NCCL allows one rank on each GPU. Any other set-up is shown one GPU, or the Trainer would use them all.
        places = environments_for(min(gpus or 2, 2)) if is_distributed else [ONE_GPU]
        command = ("-m", "tests.gpu.training", front_end, setup, root)
        ranks = [lab.python(*command, trouble=trouble, env=place | variables) for place in places]
        return [re.findall(r"^weights .*", rank.wait(expect).output, re.M) for rank in ranks]

    expected = launch("undisturbed", 0)
    launch("runs", 75, "step:4=SIGTERM")
    if setup == "out_of_memory":
        launch("runs", 1, OUT_OF_MEMORY="13")
        assert lab.run().latest_checkpoint.step == 13
    elif is_distributed:  # a rank that is killed may take another with it, whose status is then a different one
        launch("runs", None, "step:16=SIGKILL")
    else:
        launch("runs", -signal.SIGKILL, "step:16=SIGKILL")
    assert all(expected) and launch("runs", 0) == expected
    attempts = lab.run().attempts
    assert len(attempts) == 3 and attempts[1].proof == "exact" and attempts[2].first_step >= 12
    assert not [warning for attempt in attempts for warning in attempt.warnings if "failed" in warning]
