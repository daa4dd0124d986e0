"""Records the launches that were refused before they had claimed the run.

Such a launch owns nothing, so it writes to no journal and takes no attempt's number. No launch acts on this file.
"""

from dataclasses import asdict, dataclass

from expmgr.runs.format.records import Count, Time, checked, encode, read_object
from expmgr.storage import Storage

REFUSALS_FILE = "refusals.json"
_MOST_KEPT = 20


@dataclass(frozen=True)
class Refusal:
    """Describes a launch that was not the same run, and so did not train."""

    time: Time
    host: str
    message: str  # the reason, and then the lines that go on
    attempt: Count  # the run's newest at that time
    was_running: bool = False  # that attempt


def read_refusals(run: Storage) -> list[Refusal]:
    """Return the recorded refusals, oldest first. A damaged file gives none."""
    return checked((read_object(run, REFUSALS_FILE) or {}).get("refusals"), list[Refusal]) or []


def record_refusal(run: Storage, refusal: Refusal) -> None:
    """Add a refusal. One that is repeated, by other ranks or by a job that is started again, replaces the earlier."""
    others = [each for each in read_refusals(run) if (each.attempt, each.message) != (refusal.attempt, refusal.message)]
    run.write(REFUSALS_FILE, encode({"refusals": [asdict(each) for each in [*others, refusal][-_MOST_KEPT:]]}))
