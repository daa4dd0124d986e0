"""Where notices come from, and what a scheduler needs once the checkpoint is safe."""

from expmgr.platforms.base import Platform


def detect_platform() -> Platform:
    """From the environment alone; nothing is contacted."""
    return Platform()
