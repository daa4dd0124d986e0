"""As tests/helpers/warm.py, for the cases of the Trainer alone, which also run on the oldest transformers."""

import gc

from trl import DPOTrainer, SFTTrainer  # noqa: F401

import expmgr.frontends.transformers.fit  # noqa: F401
import tests.conformance.trainers
import tests.helpers.harness

if not tests.conformance.trainers.IS_OLD:
    import sentence_transformers  # noqa: F401
import torch._dynamo  # noqa: F401

gc.freeze()
