"""A stand-in for the agent that copies SageMaker's checkpoint folder to S3, as unhelpful as its docs allow."""

import random
from pathlib import Path

_SIDE_FILES = (".sagemaker-uploading", ".sagemaker-uploaded")


class Uploader:
    """Each file arrives after a delay of its own, a delete takes effect at once, and side files stay behind."""

    def __init__(self, folder: Path, longest_delay: float, seed: int, bucket: dict[str, bytes] | None = None) -> None:
        """Starts a machine: what ``bucket`` holds is downloaded, this once."""
        self.folder, self.bucket = folder, dict(bucket or {})
        self._longest_delay, self._random = longest_delay, random.Random(seed)
        self._due: dict[str, float] = {}
        for key, content in self.bucket.items():
            (folder / key).parent.mkdir(parents=True, exist_ok=True)
            (folder / key).write_bytes(content)

    def work(self, now: float) -> None:
        files = {str(path.relative_to(self.folder)): path for path in sorted(self.folder.rglob("*")) if path.is_file()}
        self.bucket = {key: content for key, content in self.bucket.items() if key in files}
        for key, path in files.items():
            if key.endswith(_SIDE_FILES):
                self.bucket[key] = b""
            elif self.bucket.get(key) != (content := path.read_bytes()):
                arrived = now >= self._due.setdefault(key, now + self._random.uniform(0, self._longest_delay))
                Path(f"{path}{_SIDE_FILES[arrived]}").touch()
                if arrived:
                    self.bucket[key] = content
                    del self._due[key]

    def checkpoints_with(self, *files: str) -> list[str]:
        """The names of those for which the bucket has all of these files, oldest first."""
        folders = {key.rpartition("/")[0] for key in self.bucket if "/checkpoints/" in key}
        found = (folder for folder in folders if all(f"{folder}/{file}" in self.bucket for file in files))
        return sorted(folder.rpartition("/")[2] for folder in found)
