"""Records where a run was last published. It is only a pointer: MLflow finds a run by its uid without this file."""

from dataclasses import dataclass

from expmgr.runs.format.records import Count, checked, encode, read_object
from expmgr.storage import Storage

LINK_FILE = "mlflow.json"


@dataclass(frozen=True)
class MlflowLink:
    tracking_uri: str  # with its secrets masked
    run_id: str
    attempt: Count  # the newest at that time


def read_link(run: Storage) -> MlflowLink | None:
    return checked(read_object(run, LINK_FILE), MlflowLink)


def write_link(run: Storage, link: MlflowLink) -> None:
    if read_link(run) != link:
        run.write(LINK_FILE, encode(link))
