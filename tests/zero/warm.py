"""Imported, on a machine without a GPU, by the process that these tests' launches are forked from."""

import gc

import accelerate  # noqa: F401
import deepspeed.runtime.zero.muon.muon_optimizer  # noqa: F401
import peft  # noqa: F401
import torch.distributed.checkpoint  # noqa: F401
from transformers import GPT2LMHeadModel  # noqa: F401

import expmgr.frontends.transformers.fit  # noqa: F401
from expmgr.runs.identity import own_files

own_files.note_imported()
gc.freeze()
