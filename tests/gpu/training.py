"""``python -m tests.gpu.training FRONT_END SETUP ROOT``: a small transformer, on a GPU if there is one.

It prints a digest of the final weights. ``OUT_OF_MEMORY=N`` makes an allocation fail in the forward pass of step N.
"""

import os
import sys

import lightning
import torch
import transformers
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler
from transformers import Trainer

import expmgr
import expmgr.frontends.transformers.fit
from expmgr.state.digests import checksums
from tests.helpers.trouble import reached

STEPS, BATCH, WORDS = 20, 4, 50


class Block(nn.TransformerEncoderLayer):
    def __init__(self):
        super().__init__(32, 2, 64, batch_first=True)


class Network(nn.Module):
    def __init__(self, recomputes):
        super().__init__()
        self.embed, self.block, self.out = nn.Embedding(WORDS, 32), Block(), nn.Linear(32, WORDS)
        self.recomputes = recomputes

    def forward(self, input_ids):
        hidden = self.embed(input_ids[:, :-1])
        hidden = checkpoint(self.block, hidden, use_reentrant=False) if self.recomputes else self.block(hidden)
        return {"loss": nn.functional.cross_entropy(self.out(hidden).flatten(0, 1).float(), input_ids[:, 1:].flatten())}


class Setup:
    def __init__(self, name):
        self.name, self.kind = name, "cuda" if torch.cuda.is_available() else "cpu"
        self.ranks = int(os.environ.get("WORLD_SIZE", 1))
        self.dtype = {"bf16": torch.bfloat16, "scaler": torch.float16}.get(name)
        self.rows = [{"input_ids": row} for row in torch.randint(WORDS, (8 * BATCH * self.ranks, 9))]
        self.network = Network(recomputes=name == "recompute")

    def compile(self):
        """On a CPU, Inductor would spend a minute in the C++ compiler."""
        if self.name in ("compile", "graphs"):
            options = {"mode": "reduce-overhead"} if self.name == "graphs" else {}
            self.network.block.compile(backend="inductor" if self.kind == "cuda" else "aot_eager", **options)

    def optimizer(self, model, **options):
        return torch.optim.AdamW(model.parameters(), 0.01, fused=self.name == "fused" or None, **options)

    def in_step(self, step):
        reached("step", step)
        if os.environ.get("OUT_OF_MEMORY") == str(step):
            torch.empty(1 << 48, dtype=torch.uint8, device=self.kind)


class Module(lightning.LightningModule):
    def __init__(self, case):
        super().__init__()
        self.network, self.case = case.network, lambda: case

    def configure_model(self):
        if self.case().name == "fsdp2":
            fully_shard(self.network, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch):
        self.case().in_step(self.global_step)
        return self.network(**batch)["loss"]

    def configure_optimizers(self):
        return self.case().optimizer(self)


def with_lightning(manager, setup):
    setup.compile()
    options = {"accelerator": setup.kind, "devices": setup.ranks, "max_steps": STEPS, "enable_progress_bar": False}
    options |= {
        "bf16": {"precision": "bf16-mixed"},
        "scaler": {"plugins": [MixedPrecision("16-mixed", setup.kind, torch.amp.GradScaler(setup.kind))]},
        "ddp": {"strategy": "ddp"},
        "fsdp2": {"strategy": ModelParallelStrategy(data_parallel_size=setup.ranks, tensor_parallel_size=1)},
    }.get(setup.name, {})
    manager.fit(manager.trainer(**options), Module(setup), DataLoader(setup.rows, BATCH, shuffle=True))


def with_transformers(manager, setup):
    class Troubled(Trainer):
        def compute_loss(self, *args, **kwargs):
            setup.in_step(self.state.global_step)
            return super().compute_loss(*args, **kwargs)

    setup.compile()
    options = {"max_steps": STEPS, "per_device_train_batch_size": BATCH, "learning_rate": 0.01, "optim": "adamw_torch"}
    options |= {"use_cpu": setup.kind == "cpu", "report_to": "none", "disable_tqdm": True}
    sharding = {"version": 2, "fsdp_version": 2, "transformer_layer_cls_to_wrap": ["Block"]}
    options |= {
        "bf16": {"bf16": True},
        "scaler": {"fp16": True},
        "fused": {"optim": "adamw_torch_fused"},
        "ddp": {"ddp_backend": "nccl" if setup.kind == "cuda" else "gloo"},
        "fsdp2": {"fsdp": "full_shard auto_wrap", "fsdp_config": sharding},
    }.get(setup.name, {})
    manager.fit(Troubled(setup.network, transformers.TrainingArguments("out", **options), train_dataset=setup.rows))


def with_loop(manager, setup):
    device = torch.device(setup.kind, int(os.environ.get("LOCAL_RANK", 0)) if setup.kind == "cuda" else None)
    model, sampler = setup.network.to(device), None
    if setup.name in ("ddp", "fsdp2"):
        torch.get_device_module(device).set_device(device)
        torch.distributed.init_process_group("nccl" if setup.kind == "cuda" else "gloo")
        sampler = DistributedSampler(setup.rows)
        if setup.name == "ddp":
            model = nn.parallel.DistributedDataParallel(model)
        else:
            fully_shard(model, mesh=init_device_mesh(setup.kind, (setup.ranks,)))
    if setup.name == "compile":
        setup.compile()
    optimizer = setup.optimizer(model, capturable=setup.name == "graphs")
    scaler = torch.amp.GradScaler(setup.kind, enabled=setup.name == "scaler")
    replay = captured_step(model, optimizer, device) if setup.name == "graphs" else None
    loader = DataLoader(setup.rows, BATCH, shuffle=sampler is None, sampler=sampler)
    with manager.loop(model=model, optimizer=optimizer, scaler=scaler) as loop:
        for _ in loop.epochs(3):
            for batch in loop.batches(loader):
                setup.in_step(loop.global_step)
                if replay:
                    loss = replay(batch["input_ids"])
                else:
                    with torch.autocast(setup.kind, setup.dtype, enabled=setup.dtype is not None):
                        loss = model(batch["input_ids"].to(device))["loss"]
                    optimizer.zero_grad()
                    scaler.scale(loss).backward()
                    scaler.step(optimizer)
                    scaler.update()
                loop.step(loss=loss)


def captured_step(model, optimizer, device):
    """The whole step as one CUDA graph, which is captured before the run is resumed."""
    static, side = torch.zeros(BATCH, 9, dtype=torch.long, device=device), torch.cuda.Stream()
    graph = torch.cuda.CUDAGraph()

    def step():
        (loss := model(static)["loss"]).backward()
        optimizer.step()
        return loss.detach()

    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
            optimizer.zero_grad()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        loss = step()

    def replay(rows):
        static.copy_(rows)
        graph.replay()
        return loss.clone()

    return replay


if __name__ == "__main__":
    front_end, name, root = sys.argv[1:]
    saves = {"every_steps": 3, "background": True}
    manager = expmgr.ExperimentManager(root=root, deterministic=True, checkpoint=saves, mlflow={"enabled": False})
    setup = Setup(name)
    globals()[f"with_{front_end}"](manager, setup)
    print("weights", *checksums(list(setup.network.state_dict().values())))
