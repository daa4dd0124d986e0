"""Decides whether a launch with more epochs or steps may go on with a run."""

from collections.abc import Collection, Mapping

from expmgr.session import Session


def check_raised_counts(
    session: Session, lengths: Collection[int | None], now: int | None, limits: Mapping[str, int] | None = None
) -> None:
    """Refuse the numbers raised in the identity, unless one is the run's length and the others rise in proportion.

    For example, ``epochs`` may go from 10 to 20 while ``warmup`` goes from 1 to 2. ``lengths`` holds the run's old
    length in each unit that may be meant. ``now`` is the new length, or None if the script counts for itself. In that
    case a number also counts as the length if one of the ``limits``, which end the script's loops, has risen just as it
    has.
    """
    changes = session.start.raised_counts
    saved = session.now.loaded.header.get("limits", {}) if session.now.loaded else {}
    risen = [(saved.get(text), value) for text, value in (limits or {}).items()]
    lengthening = (each for each in changes if each.old in lengths or (each.old, each.new) in risen)
    limit = next((change for change in lengthening if now in (None, change.new)), None)
    others = [each for each in changes if not limit or each.new * limit.old != each.old * limit.new]
    if others:
        session.checks.refuse_config(others)


def check_longer(session: Session, was: int, now: int, *, is_last_phase: bool) -> bool:
    """Tell whether a new number of epochs extends a finished run. Any other change is refused, or only warned of."""
    settings = session.spec.settings
    extends = now > was and is_last_phase and bool(settings.run.id or settings.resume.on_mismatch == "warn")
    if not extends:
        fix = "Put the number in the manager's identity, so that it names another run."
        if now > was and is_last_phase:
            fix = f"{fix} Or give the manager id={session.spec.id!r}, to train this one for longer."
        problem = f"Run {session.spec.label} finished with {was} epochs, and the script now asks for {now}."
        session.checks.refuse_length(problem, fix)
    return extends
