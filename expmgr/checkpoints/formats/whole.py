"""Stores a state that one rank holds as an ordinary ``torch.save`` file."""

from expmgr.checkpoints.files import write_state
from expmgr.checkpoints.formats.base import Format, Written
from expmgr.console import Advance
from expmgr.lifecycle.group import Group
from expmgr.runs.format.catalog import CHECKPOINTS
from expmgr.runs.format.manifest import STATE_FILE
from expmgr.state.trees import Tree, size_of
from expmgr.storage import Storage


class Whole(Format):
    """Stores the whole state in one file, which other programs can open."""

    layout = "whole"

    def save(self, run: Storage, name: str, state: Tree, group: Group, advance: Advance) -> Written:
        key = f"{CHECKPOINTS}/{name}/{STATE_FILE}"
        return Written({STATE_FILE: write_state(run, key, state, size_of(state), advance)})
