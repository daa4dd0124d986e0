"""Reads the records of a run's attempts, so that reading them again costs only what is new.

In a bucket, a *summary* copies the records of the old attempts into one file, which saves a request for each. Where it
is absent or damaged, they are read one by one.
"""

import time
from dataclasses import asdict

from expmgr.runs import ownership
from expmgr.runs.format.journal import EVENTS, METRICS, JournalReader, Line
from expmgr.runs.format.lines import checked_event, checked_metrics
from expmgr.runs.format.records import Owner, attempt_numbers, owner_from, read_object, read_owner, write_compressed
from expmgr.runs.history.history import AttemptFiles
from expmgr.storage import Storage, read_each

SUMMARY_FILE = "summary.json.gz"
# The summary is written anew once so many attempts could be added, and not looked for in a run with fewer.
_WORTHWHILE = 4


class AttemptsReader:
    """Reads all attempts of one run."""

    def __init__(self, run: Storage) -> None:
        self._run = run
        self._settled: dict[int, AttemptFiles] = {}
        self._readers: dict[int, _AttemptReader] = {}
        self._summarized = 0  # attempts

    def read(self) -> list[AttemptFiles]:
        numbers = attempt_numbers(self._run)
        if not (self._settled or self._run.is_local) and len(numbers) > _WORTHWHILE:
            self._settled = _read_summary(self._run)
            self._summarized = len(self._settled)
        last = None
        while numbers and not last:  # a folder that holds no attempt does not end the one before it
            last = self._read_one(numbers.pop(), is_last=True)
        unread = [number for number in numbers if number not in self._settled]
        found = self._settled | dict(zip(unread, read_each(self._run, self._read_one, unread), strict=True))
        return [files for files in (*map(found.get, numbers), last) if files]

    def continued(self, run: Storage, known: list[AttemptFiles]) -> "AttemptsReader":
        """Return a new reader that reuses the attempts in ``known`` whose files can no longer change."""
        reader = AttemptsReader(run)
        reader._settled = self._settled | {files.number: files for files in _settled(known)}
        reader._summarized = self._summarized
        if run is self._run:  # another storage has its own deadline
            reader._readers = {number: each for number, each in self._readers.items() if number not in reader._settled}
        return reader

    def summarize(self, known: list[AttemptFiles]) -> None:
        """Write the summary if that saves readers enough requests. Only the run's owner may call this."""
        if not self._run.is_local and len(settled := _settled(known)) - self._summarized >= _WORTHWHILE:
            entries = [vars(files) | {"owner": asdict(files.owner)} for files in settled]
            write_compressed(self._run, SUMMARY_FILE, {"attempts": entries})

    def _read_one(self, number: int, is_last: bool = False) -> AttemptFiles | None:
        if number in self._settled:
            return self._settled[number]
        return self._readers.setdefault(number, _AttemptReader(self._run, number)).read(is_last=is_last)


class _AttemptReader:
    def __init__(self, run: Storage, number: int) -> None:
        self._run, self._number = run, number
        self._owner: Owner | None = None
        self._events: list[Line] = []
        self._event_reader = JournalReader(run, number, EVENTS)
        self._metric_reader: JournalReader | None = None

    def read(self, *, is_last: bool) -> AttemptFiles | None:
        owner = self._owner = self._owner or read_owner(self._run, self._number)
        self._events.extend(self._event_reader.read())
        dead = not is_last or owner is None
        if is_last and owner and not self._has_ended() and (dead := ownership.is_known_dead(owner)):
            self._events.extend(self._event_reader.read())  # one that has ended meanwhile must not look lost
        events = list(self._events)
        if owner is None and not events:
            return None
        owner = owner or Owner(started=events[0]["time"], host="unknown", pid=0)
        if self._has_ended():
            return AttemptFiles(self._number, owner, events)
        beat = ownership.last_heartbeat(self._run, self._number, owner)
        alive = not dead and (time.time() - beat < ownership.LEASE_SECONDS or ownership.is_starting_up(owner, events))
        self._metric_reader = self._metric_reader or JournalReader(self._run, self._number, METRICS)
        return AttemptFiles(self._number, owner, events, self._metric_reader.last(), beat, alive)

    def _has_ended(self) -> bool:
        return any(line["event"] == "ended" for line in reversed(self._events))


def _settled(attempts: list[AttemptFiles]) -> list[AttemptFiles]:
    """Return the attempts whose journals cannot grow: all but the last two.

    The last but one may have been taken over, and still be writing.
    """
    return attempts[:-2]


def _read_summary(run: Storage) -> dict[int, AttemptFiles]:
    try:
        return {
            int(entry["number"]): AttemptFiles(
                int(entry["number"]),
                owner,
                list(filter(None, map(checked_event, entry["events"]))),
                checked_metrics(entry["last_progress"]),
                float(entry["last_heartbeat"]),
            )
            for entry in (read_object(run, SUMMARY_FILE) or {})["attempts"]
            if (owner := owner_from(entry["owner"]))
        }
    except (LookupError, TypeError, ValueError):
        return {}
