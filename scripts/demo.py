"""Train, preempt with a real signal, resume, and compare with a run that was never interrupted."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch

import expmgr

OVERRIDES = ["+exp=llm", "trainer.max_steps=100", "trainer.val_check_interval=50", "checkpoint.every_steps=40"]


def train(tag: str, *, preempt: bool = False) -> tuple[int, str]:
    """The exit status, and the run's label."""
    arguments = ["-m", "expmgr.train", *OVERRIDES, f"run.tag={tag}"]
    print(f"\n$ python {' '.join(arguments)}", flush=True)
    label = ""
    with subprocess.Popen(
        [sys.executable, *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as job:
        for line in job.stdout or ():
            print(f"  {line}", end="", flush=True)
            if found := re.search(r"run (llm/\w+)", line):
                label = found[1]
            if preempt and "Saved step-000000040" in line:
                print(f"$ kill -TERM {job.pid}", flush=True)
                os.kill(job.pid, signal.SIGTERM)
    print(f"  exit status {job.returncode}")
    return job.returncode, label


def final_weights(label: str) -> dict[str, torch.Tensor]:
    return torch.load(expmgr.open_run(Path("runs", label)).latest_checkpoint.path)["state_dict"]


def main() -> None:
    stamp = time.strftime("%m%d-%H%M%S")
    preempted, _ = train(f"interrupted-{stamp}", preempt=True)
    resumed, interrupted_run = train(f"interrupted-{stamp}")
    undisturbed, undisturbed_run = train(f"undisturbed-{stamp}")
    if (preempted, resumed, undisturbed) != (75, 0, 0):
        sys.exit("The exit statuses should have been 75, 0 and 0.")
    ours, theirs = final_weights(interrupted_run), final_weights(undisturbed_run)
    if differing := [name for name in theirs if not torch.equal(ours[name], theirs[name])]:
        sys.exit(f"These weights differ: {', '.join(differing)}")
    tools = Path(os.path.relpath(Path(sys.executable).parent))
    print(f"\nAll {len(ours)} tensors of {interrupted_run} and {undisturbed_run} are bit-identical.")
    print(f"See what happened with `{tools / 'expmgr'} show {Path(interrupted_run).name}` or `{tools / 'mlflow'} ui`.")


if __name__ == "__main__":
    main()
