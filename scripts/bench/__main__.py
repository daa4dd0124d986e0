import argparse
import logging
import os
import tempfile
import warnings
from pathlib import Path

from scripts.bench import (
    background,
    bucket,
    device,
    disk,
    fine_tuning,
    launches,
    long_runs,
    ranks,
    reading,
    rounding,
    steps,
    trainer,
    transfers,
    walking,
)
from scripts.bench.subject import SIZES
from scripts.bench.table import Results

AT_EVERY_SIZE = {"save": disk.saves, "load": disk.loads}
AT_ONE_SIZE = {"background": background.run, "s3": bucket.run, "incremental": fine_tuning.run, "shards": ranks.shards}
UNSIZED = {
    "short-step": steps.run,
    "walk": walking.run,
    "agreement": ranks.agreement,
    "milestones": long_runs.milestones,
    "requests": long_runs.requests,
    "transfers": transfers.run,
    "step": launches.cost_per_step,
    "start": launches.start_up,
    "mlflow": launches.cost_of_mlflow,
    "night": launches.interruptions,
    "cli": reading.run,
    "rounding": rounding.run,
    "trainer": trainer.run,
    "device": device.run,
}


def main() -> None:
    parts = AT_EVERY_SIZE | AT_ONE_SIZE | UNSIZED
    parser = argparse.ArgumentParser(prog="python -m scripts.bench")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=["1GB", "100MB", "4GB", "small-tensors"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", default=".", help="on the disk to measure; needs 15 GB")
    given = parser.parse_args()
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", MLFLOW_DISABLE_TELEMETRY="true")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    results = Results()
    for part in given.parts:
        sizes = given.sizes if part in AT_EVERY_SIZE else given.sizes[:1]
        for size in sizes:
            with tempfile.TemporaryDirectory(prefix=".bench-", dir=given.folder) as scratch:
                sized = [] if part in UNSIZED else [size]
                parts[part](results, Path(scratch).absolute(), *sized, given.rounds)


if __name__ == "__main__":
    main()
