"""One launch of the +exp=llm model, under expmgr or under stock Lightning at its best, that reports its steps.

python -m scripts.bench.job TOOL FOLDER STEPS [--ranks N] [--every STEPS] [--small] [--no-mlflow]
"""

import argparse
import os
import sys
import time
from pathlib import Path

import lightning
import torch
import xxhash
from lightning.pytorch.callbacks import ModelCheckpoint

from expmgr.examples.gpt import GPT
from expmgr.examples.text import TextData


class Report(lightning.Callback):
    def on_train_batch_end(self, trainer, *_) -> None:
        if trainer.is_global_zero and not trainer.fit_loop._should_accumulate():
            print("step", trainer.global_step, time.time(), flush=True)


class Model(GPT):
    def on_fit_end(self) -> None:
        weights = torch.cat([parameter.detach().flatten() for parameter in self.parameters()])
        print("weights", xxhash.xxh64_hexdigest(weights.numpy().data), flush=True)


def main() -> None:
    print("imported", time.time(), flush=True)
    parser = argparse.ArgumentParser()
    parser.add_argument("tool", choices=["expmgr", "lightning"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("steps", type=int)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--every", type=int)
    parser.add_argument("--small", action="store_true", help="a model that takes many steps in little time")
    parser.add_argument("--no-mlflow", action="store_true")
    given = parser.parse_args(sys.argv[1:])
    options = {"max_steps": given.steps, "accumulate_grad_batches": 2, "gradient_clip_val": 1.0, "limit_val_batches": 0}
    options |= {"accelerator": "cpu", "devices": given.ranks, "log_every_n_steps": 10, "callbacks": [Report()]}
    options |= {"enable_progress_bar": False, "enable_model_summary": False}

    def parts() -> dict:
        if given.small:
            return {"model": Model(context=8, width=8, layers=1), "datamodule": TextData(context=8, batch_size=2)}
        return {"model": Model(), "datamodule": TextData()}

    if given.tool == "expmgr":
        import expmgr

        saves = {"every_steps": given.every, "every_seconds": None}
        store = {"tracking_uri": os.environ["BENCH_MLFLOW"], "enabled": not given.no_mlflow}
        manager = expmgr.ExperimentManager(root=given.folder, id="run", seed=0, checkpoint=saves, mlflow=store)
        manager.fit(manager.trainer(**options), **parts())
    else:
        # Lightning imports each of these that is installed, and its users need have none.
        sys.modules.update(dict.fromkeys(["adlfs", "gcsfs", "s3fs"]))
        lightning.seed_everything(0)
        if given.every:
            saving = {"every_n_train_steps": given.every, "save_on_exception": True, "save_last": True}
            options["callbacks"].append(ModelCheckpoint(given.folder, enable_version_counter=False, **saving))
        last = given.folder / "last.ckpt"
        trainer = lightning.Trainer(logger=False, enable_checkpointing=bool(given.every), **options)
        trainer.fit(**parts(), ckpt_path=last if last.exists() else None)


if __name__ == "__main__":
    main()
