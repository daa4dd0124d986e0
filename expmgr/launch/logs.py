"""Keeping secrets out of the console's log."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from expmgr.config.secrets import Secrets


@contextmanager
def scrubbed_logs(secrets: Secrets) -> Iterator[None]:
    """By the record factory, since Hydra replaces the handlers for every job."""
    make_record = logging.getLogRecordFactory()

    def make_scrubbed(*args: object, **kwargs: object) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        try:
            message = record.getMessage()
        except (TypeError, ValueError):  # logging reports a bad format itself
            return record
        record.msg, record.args = secrets.scrub(message), None
        return record

    if secrets.values:
        logging.setLogRecordFactory(make_scrubbed)
    try:
        yield
    finally:
        logging.setLogRecordFactory(make_record)
