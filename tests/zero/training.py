"""A loop around a DeepSpeed engine: ``python -m tests.zero.training STAGE PRECISION ROOT``.

An epoch has five batches and a step two, so that every other epoch ends inside a window. With the root ``plain`` the
loop runs without expmgr. SCALE multiplies the loss, and with EAGER the script calls ``loop.step`` after each batch.
The third epoch has the best score. With SUMS, gradients are accumulated in that dtype. CLIP is the gradients' norm.
Beside the engine, a probe has an optimizer of its own that steps once an epoch, and an average is only a variable.
"""

import os
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import deepspeed
import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.helpers import loops
from tests.helpers.trouble import reached
from tests.zero import devices

SAVES = {"every_steps": 3, "background": False, "keep": {"monitor": "score"}}


def network():
    model = nn.Sequential(nn.Linear(6, 7), nn.BatchNorm1d(7), nn.Dropout(0.2), nn.Linear(7, 7), nn.Linear(7, 1))
    model[3].weight.requires_grad = False
    return model


def main(stage, precision, root):
    deepspeed.init_distributed("nccl" if devices.prepare() == "cuda" else "gloo")
    torch.manual_seed(7)
    manager = None if root == "plain" else loops.manager_in(root, checkpoint=SAVES)
    dtype = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}[precision]
    model = network().to(dtype)
    trained = [weights for weights in model.parameters() if weights.requires_grad]
    optimizer = torch.optim.AdamW([{"params": trained[:2]}, {"params": trained[2:], "lr": 0.02}], 0.01, weight_decay=0)
    zero = {"stage": int(stage), "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": 2,
    }
    config["gradient_clipping"] = float(os.environ.get("CLIP", "1"))
    config["zero_optimization"] = zero | {"stage3_param_persistence_threshold": 10}
    if precision != "fp32":
        config[precision] = {"enabled": True} | ({"initial_scale_power": 17} if precision == "fp16" else {})
    config["data_types"] = {"grad_accum_dtype": os.environ.get("SUMS")}
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    engine, optimizer, _, schedule = deepspeed.initialize(
        model=model, optimizer=optimizer, lr_scheduler=schedule, config=config
    )
    loader = DataLoader(loops.Rows(20, engine.global_rank).rows, 4, generator=torch.Generator())
    probe, average = nn.Linear(6, 1).to(engine.device), nn.Linear(6, 1).to(engine.device)
    beside = {"probe": probe, "its_optimizer": (its_optimizer := torch.optim.SGD(probe.parameters(), 0.01))}
    plainly = nullcontext(SimpleNamespace(epochs=range, steps=iter))
    with manager.loop(model=engine, **beside) if manager else plainly as loop:
        for epoch in loop.epochs(4):
            for x in loop.steps(loader):
                reached("batch", engine.micro_steps)
                engine.backward(loops.loss_of(engine, x.to(engine.device, dtype)) * float(os.environ.get("SCALE", "1")))
                engine.step()
                loops.loss_of(probe, x.to(engine.device)).backward()
                average.weight.data.lerp_(probe.weight.data, 0.5)
                if os.environ.get("EAGER"):
                    loop.step()
            its_optimizer.step()
            its_optimizer.zero_grad()
            if manager:
                loop.log(score=abs(epoch - 2))
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        torch.save(model.state_dict(), f"{root}-{engine.global_rank}.pt")
    torch.save([average.weight, engine.optimizer.clip_grad], f"{root}-beside-{engine.global_rank}.pt")
    os._exit(0)  # gloo's threads may abort a process as it ends


if __name__ == "__main__":
    main(*sys.argv[1:])
