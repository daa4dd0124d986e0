"""Classifies MLflow's errors as temporary or permanent, and saves the publisher's traceback in the run folder."""

import shlex
from contextlib import suppress

from expmgr.errors import ExpmgrError, causes
from expmgr.runs.format.records import attempt_folder, attempt_numbers, read_owner
from expmgr.storage import open_storage

_TRACEBACK_FILE = "errors/publisher.txt"
_DECLINED = (400, 401, 403, 404, 501)


class PassingError(ExpmgrError):
    """The store is down, slow or failing, so the same delivery may succeed later."""


class DeletedExperimentError(ExpmgrError):
    """The run's experiment was deleted. The message ends with the command that restores it, so nothing may follow."""


def advised(error: ExpmgrError, advice: str) -> str:
    """Return the error's message followed by ``advice``, unless the message already ends with advice of its own."""
    return str(error) if isinstance(error, DeletedExperimentError) else f"{str(error).rstrip('.')}. {advice}"


def catching_up(run_url: str) -> str:
    """Return the text that ends a publishing warning: training is unaffected, and ``expmgr sync`` catches up."""
    return (
        "Training is not affected, and the run folder has everything. "
        f"The next attempt catches up, and so does: expmgr sync {shlex.quote(run_url)}"
    )


def http_status(error: BaseException) -> int | None:
    """Return the status that MLflow gives this error, or one that it wraps. A database's errors have one too."""
    wrappers = (cause for cause in causes(error) if hasattr(cause, "get_http_status_code"))
    return next((int(wrapper.get_http_status_code()) for wrapper in wrappers), None)


def is_declined(error: BaseException) -> bool:
    """Tell whether the store has understood a request and will not carry it out, however often it is asked."""
    return isinstance(error, NotImplementedError) or http_status(error) in _DECLINED


def keep_traceback(run_url: str, pid: int, trace: str) -> None:
    """Store the publisher's traceback in the folder of the attempt that process ``pid`` owns, unless one is there.

    It gets a file of its own, since the attempt's log may be closed by now.
    """
    with suppress(OSError):  # the storage may be what has failed
        run = open_storage(run_url)
        for number in reversed(attempt_numbers(run)):
            if (owner := read_owner(run, number)) and owner.pid == pid:
                return run.create(f"{attempt_folder(number)}/{_TRACEBACK_FILE}", f"{trace}\n".encode(errors="replace"))
    return None
