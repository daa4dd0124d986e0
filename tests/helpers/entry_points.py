"""Has Lightning look for callbacks among the installed packages once, and not for each of thousands of Trainers."""

from functools import cache

from lightning.fabric.utilities import registry

registry.entry_points = cache(registry.entry_points)
registry.entry_points(group="lightning.pytorch.callbacks_factory")
