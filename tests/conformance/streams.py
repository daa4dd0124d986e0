"""The three libraries for streaming data, each over files of its own. Every rank has six batches of them."""

import json
import os
from pathlib import Path

import datasets
import lightning
import litdata
import torch
import webdataset
from datasets.distributed import split_dataset_by_node
from torch.utils.data import DataLoader

from tests.conformance.training import Training

SHARDS, BATCH = 4, 4


class Reader(lightning.LightningModule):
    """It prints the rows of each batch, and its weights depend on their order."""

    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1))

    def loss(self, batch):
        print("rows", *batch["row"].tolist(), flush=True)
        x = torch.sin(batch["row"][:, None] * torch.arange(1.0, 5.0))
        return (self.layers(x) - x.sum(1, keepdim=True)).square().mean()

    def training_step(self, batch):
        self.log("loss", loss := self.loss(batch))
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.layers(batch).mean())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


def hugging_face(workers=0, persistent=False, shuffled=False, set_epoch=False, limit=None):
    files = sorted(map(str, _folder().glob("*.jsonl")))
    rows = datasets.load_dataset("json", data_files=files, split="train", streaming=True)
    if shuffled:
        rows = rows.shuffle(seed=1, buffer_size=8, max_buffer_input_shards=1)
    if _ranks() > 1:
        rows = split_dataset_by_node(rows, int(os.environ["RANK"]), _ranks())
    training = _training(DataLoader(rows, BATCH, num_workers=workers, persistent_workers=persistent), limit)
    if set_epoch:
        training.epoch_starts = rows.set_epoch
    return training


def lit(workers=0, persistent=False, combined=False, own_loader=True, limit=None):
    if _ranks() > 1:  # litdata asks for its rank as the dataset is made
        torch.distributed.init_process_group("gloo")
    rows = litdata.StreamingDataset(str(_folder() / "litdata"), shuffle=True)
    if combined:
        rows = litdata.CombinedStreamingDataset([rows, litdata.StreamingDataset(str(_folder() / "litdata"))], seed=1)
    kind = litdata.StreamingDataLoader if own_loader else DataLoader
    return _training(kind(rows, batch_size=BATCH, num_workers=workers, persistent_workers=persistent), limit)


def web(workers=0, seeded=True):
    urls = sorted(map(str, _folder().glob("*.tar")))
    rows = webdataset.WebDataset(urls, shardshuffle=SHARDS, detshuffle=True, seed=1)
    rows = rows.compose(webdataset.detshuffle(8, 8, seed=2)) if seeded else rows.shuffle(24)
    kind = webdataset.WebLoader if workers else DataLoader
    return _training(kind(rows.map(_row_of), batch_size=BATCH, num_workers=workers))


def write_files(folder, size):
    (folder / "litdata").mkdir(parents=True)
    for shard, rows in enumerate(torch.arange(size).view(SHARDS, -1).tolist()):
        (folder / f"{shard}.jsonl").write_text("".join(json.dumps({"row": row}) + "\n" for row in rows))
        with webdataset.TarWriter(str(folder / f"{shard}.tar")) as archive:
            for row in rows:
                archive.write({"__key__": str(row), "txt": str(row)})
    cache = litdata.streaming.Cache(str(folder / "litdata"), chunk_size=size // SHARDS)
    for row in range(size):
        cache[row] = {"row": row}
    cache.done()
    cache.merge()


def _training(loader, limit=None):
    return Training(Reader(), loader, DataLoader(torch.ones(4, 4), 2), trainer={"limit_train_batches": limit})


def _row_of(sample):
    return {"row": int(sample["txt"])}


def _ranks():
    return int(os.environ.get("WORLD_SIZE", "1"))


def _folder():
    return Path(os.environ["STREAM_FILES"]) / f"ranks-{_ranks()}"


if __name__ == "__main__":
    for ranks in (1, 2):
        write_files(Path(os.environ["STREAM_FILES"]) / f"ranks-{ranks}", 6 * BATCH * ranks)
