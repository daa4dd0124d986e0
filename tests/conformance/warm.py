"""As tests/helpers/warm.py, with the libraries of this suite."""

import gc

import peft  # noqa: F401
from transformers import LlamaForCausalLM  # noqa: F401

import tests.conformance.callbacks
import tests.conformance.forecasters
import tests.conformance.metrics
import tests.conformance.models
import tests.conformance.optimizers
import tests.conformance.streams
import tests.helpers.warm
from expmgr.runs.identity import own_files

# Its first call lists every installed package, which takes longer than the training.
tests.conformance.models.forecast("NBeats").model.configure_optimizers()
own_files.note_imported()
gc.freeze()
