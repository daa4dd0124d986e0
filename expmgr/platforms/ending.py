"""After a notice, once all is saved: what the attempt's end means, and who starts the next."""

import logging
from collections.abc import Callable

from expmgr.config.schema import Settings
from expmgr.errors import ExpmgrError
from expmgr.platforms.base import Platform
from expmgr.platforms.notices import Notice

log = logging.getLogger(__name__)


def outcome_of(notice: Notice, platform: Platform) -> str:
    return "interrupted" if notice.deliberate or platform.was_cancelled(notice) else "preempted"


def requeue(platform: Platform, settings: Settings, warn: Callable[[str], None] = log.warning) -> bool:
    """A run that cannot checkpoint would start over each time, for ever."""
    if settings.preemption.requeue is False or not settings.checkpoint.enabled:
        return False
    try:
        return platform.requeue()
    except ExpmgrError as error:
        warn(str(error))
        return False
