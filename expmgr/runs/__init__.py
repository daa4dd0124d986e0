"""The run folder: identity, ownership, journal, history, checkpoints. Nothing here needs torch."""
