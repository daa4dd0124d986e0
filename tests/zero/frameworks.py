"""``python -m tests.zero.frameworks FRAMEWORK KIND PRECISION ROOT``, where KIND is a stage of ZeRO or ``fsdp``.

An epoch has five batches on each of two ranks, and a step two. With the root ``plain`` it runs without expmgr. Each
rank saves its last weights as ROOT-RANK.pt. OPTIONS holds further arguments of the framework's trainer, as JSON.
Under Lightning, ROWS is the size of the data, and with SMOOTH there is no dropout or batch normalization. With ADAPTER
the Trainer trains a LoRA, beside a reference model.
"""

import json
import os
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import accelerate
import deepspeed
import lightning
import peft
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, FSDPStrategy
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2LMHeadModel, Trainer

from tests.helpers import flat_loop, loops
from tests.helpers.trouble import reached
from tests.zero import devices


def engine_config(stage, precision):
    zero = {"stage": int(stage), "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    zero |= {"stage3_param_persistence_threshold": 10, "stage3_gather_16bit_weights_on_model_save": True}
    config = {"zero_optimization": zero, "train_micro_batch_size_per_gpu": 4, "gradient_clipping": 1.0}
    config |= {"bf16": {"enabled": True}} if precision == "bf16" else {}
    config |= {"fp16": {"enabled": True, "initial_scale_power": 17}} if precision == "fp16" else {}
    return config


def rows(size, seed=0):
    return DataLoader(loops.Rows(size, seed).rows, 4, generator=torch.Generator())


def whole_weights(model):
    if isinstance(model, FullyShardedDataParallel):
        with FullyShardedDataParallel.state_dict_type(model, torch.distributed.fsdp.StateDictType.FULL_STATE_DICT):
            return model.state_dict()
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return {name: each.clone() for name, each in model.state_dict().items()}


class ZeroOnACpu(DeepSpeedStrategy):
    root_device = torch.device("cpu", 0)

    def setup_environment(self):
        DDPStrategy.setup_environment(self)

    def setup_distributed(self):
        self.set_world_ranks()
        self._init_deepspeed_distributed()


class FsdpOnACpu(FSDPStrategy):
    """Lightning refuses only the class itself on a CPU."""


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network, self.batches = flat_loop.network(), 0

    def training_step(self, batch):
        reached("batch", self.batches)
        self.batches += 1
        return loops.loss_of(self.network, batch)

    def validation_step(self, batch):
        self.log("val_loss", loops.loss_of(self.network, batch).float(), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.trainer.model.parameters(), 0.01)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}]

    def on_save_checkpoint(self, checkpoint):
        checkpoint["batches"] = self.batches

    def on_load_checkpoint(self, checkpoint):
        self.batches = checkpoint["batches"]


def with_lightning(manager, kind, precision, device, root, options):
    if kind == "fsdp":
        strategy = FsdpOnACpu if device == "cpu" else FSDPStrategy
        strategy = strategy(auto_wrap_policy={nn.Sequential}, state_dict_type="sharded")
    else:
        config = engine_config(kind, precision) | {"zero_allow_untested_optimizer": True}
        strategy = (ZeroOnACpu if device == "cpu" else DeepSpeedStrategy)(config=config)
    settings = {"max_epochs": 4, "accumulate_grad_batches": 2, "logger": False}
    settings |= {"precision": {"fp32": "32-true", "fp16": "16-true", "bf16": "bf16-true"}[precision]}
    settings |= {"enable_progress_bar": False, "enable_model_summary": False}
    settings |= {"callbacks": [ModelCheckpoint(f"{root}-files", monitor="val_loss")]}
    ranks = int(os.environ["WORLD_SIZE"])
    build = manager.trainer if manager else lightning.Trainer
    trainer = build(accelerator=device, devices=ranks, strategy=strategy, **settings | options)
    model, data = Module(), (rows(int(os.environ.get("ROWS", "40"))), rows(8, seed=1))
    manager.fit(trainer, model, *data) if manager else trainer.fit(model, *data)
    weights = whole_weights(trainer.strategy.model if kind == "fsdp" else model.to(trainer.strategy.root_device))
    if manager:
        (scores,) = trainer.validate(model, data[1], ckpt_path=manager.run.best_checkpoint.path, verbose=False)
        print("the best checkpoint scores", scores["val_loss"])
    return weights


class Troubled(Trainer):
    reference = None

    def compute_loss(self, model, inputs, return_outputs=False, **kwargs):
        reached("step", self.state.global_step)
        result = super().compute_loss(model, inputs, return_outputs, **kwargs)
        if return_outputs or self.reference is None:
            return result
        with torch.no_grad():
            weight = self.reference(**inputs).loss
        return result * weight


def with_transformers(manager, kind, precision, device, root, options):
    config = engine_config(kind, precision) | {"gradient_accumulation_steps": "auto"}
    settings = {"num_train_epochs": 2, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    settings |= {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "save_total_limit": 2, "logging_steps": 1}
    settings |= {"optim": "adamw_torch", "learning_rate": 0.01, "report_to": "none", "disable_tqdm": True}
    settings |= {"dataloader_pin_memory": False} | ({} if precision == "fp32" else {precision: True})
    if device == "cpu":
        transformers.training_args.is_torch_bf16_gpu_available = lambda: True
    arguments = transformers.TrainingArguments(f"{root}-files", deepspeed=config, **settings | options)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=21, n_positions=8, n_embd=6, n_layer=1, n_head=2))
    if os.environ.get("ADAPTER"):
        model = peft.get_peft_model(model, peft.LoraConfig(r=3, target_modules=["c_attn"], fan_in_fan_out=True))
    texts = torch.randint(21, (48, 8), generator=torch.Generator().manual_seed(0))
    texts = [{"input_ids": row, "labels": row} for row in texts]
    trainer = Troubled(model, arguments, train_dataset=texts[:40], eval_dataset=texts[40:])
    if os.environ.get("ADAPTER"):  # an engine of its own, as TRL makes for a reference model
        reference = GPT2LMHeadModel(model.config).eval()
        trainer.reference, *_ = deepspeed.initialize(model=reference, config=engine_config(3, precision))
    manager.fit(trainer) if manager else trainer.train()
    trainer.save_model(f"{root}-model")
    return whole_weights(model)


def with_accelerate(manager, kind, precision, device, root, options):
    if kind == "fsdp":
        plugin = accelerate.FullyShardedDataParallelPlugin(fsdp_version=1, use_orig_params=True)
        plugin.sync_module_states, plugins = False, {"fsdp_plugin": plugin}
    else:
        config = engine_config(kind, precision) | {"gradient_accumulation_steps": 2}
        plugins = {"deepspeed_plugin": accelerate.DeepSpeedPlugin(config)}
    accelerator = accelerate.Accelerator(gradient_accumulation_steps=2, **plugins)
    network = flat_loop.network()
    optimizer = torch.optim.AdamW(network.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    model, optimizer, schedule, loader = accelerator.prepare(network, optimizer, schedule, rows(40))
    assert isinstance(model, FullyShardedDataParallel if kind == "fsdp" else deepspeed.DeepSpeedEngine)
    block = nullcontext(SimpleNamespace(epochs=range, steps=iter))
    with manager.loop(model=model, optimizer=optimizer, schedule=schedule) if manager else block as loop:
        for _ in loop.epochs(2):
            for x in loop.steps(loader):
                reached("step", getattr(loop, "global_step", None))
                with accelerator.accumulate(model):
                    accelerator.backward(loops.loss_of(model, x))
                    optimizer.step()
                    schedule.step()
                    optimizer.zero_grad()
    return whole_weights(model if kind == "fsdp" else network)


def main(framework, kind, precision, root):
    device = devices.prepare()
    lightning.seed_everything(7)
    saves = {"every_steps": 2, "background": precision == "fp16" or kind == "fsdp"}
    saves |= {"keep": {"monitor": "val_loss"}} if framework == "lightning" else {}
    manager = None if root == "plain" else loops.manager_in(root, checkpoint=saves)
    options = json.loads(os.environ.get("OPTIONS", "{}"))
    weights = globals()[f"with_{framework}"](manager, kind, precision, device, root, options)
    torch.save(weights, f"{root}-{os.environ['RANK']}.pt")
    sys.stdout.flush()
    os._exit(0)  # gloo's threads may abort a process as it ends


if __name__ == "__main__":
    main(*sys.argv[1:])
