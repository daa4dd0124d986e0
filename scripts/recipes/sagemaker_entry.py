"""A SageMaker container's entry point. Each hyperparameter is an override: {"+exp": "llm", "model.lr": "3e-4"}."""

import json
import os
import signal
import sys
from pathlib import Path

# Process 1 loses a signal that it has no handler for. A blocked one waits, across exec, until expmgr listens.
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

config_folder = Path(os.environ.get("SM_INPUT_CONFIG_DIR", "/opt/ml/input/config"))
hyperparameters = json.loads((config_folder / "hyperparameters.json").read_text())
overrides = [f"{key}={value}" for key, value in hyperparameters.items() if not key.startswith(("sagemaker_", "_"))]
# SageMaker passes the one word "train", unless the job has container arguments.
arguments = [] if sys.argv[1:] == ["train"] else sys.argv[1:]

os.execv(sys.executable, [sys.executable, "-m", "expmgr.train", *arguments, *overrides])
