"""As tests/helpers/warm.py, for the cases of the Trainer alone, which also run on the oldest transformers."""

import gc
import tempfile

import safetensors.torch
import torchdata.stateful_dataloader  # noqa: F401
from trl import DPOTrainer, SFTTrainer  # noqa: F401

import expmgr.frontends.transformers.fit
import expmgr.manager  # noqa: F401
import tests.conformance.trainers
import tests.helpers.harness
from expmgr.frontends.transformers.recording import globals_bound_to
from expmgr.runs.identity import own_files

if not tests.conformance.trainers.IS_OLD:
    import sentence_transformers  # noqa: F401
import torch._dynamo  # noqa: F401

with tempfile.TemporaryDirectory() as folder:  # the first save compiles a thousand patterns
    tests.conformance.trainers.gpt().save_pretrained(folder)
globals_bound_to(safetensors.torch.save_file)
own_files.note_imported()
gc.freeze()
