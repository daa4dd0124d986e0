"""The front end for Lightning's Trainer, under either of its package names. Nothing else imports Lightning.

``manager.fit`` and the callbacks both go through ``managed_fit``. For the length of one fit it gives the trainer's
loops and connectors a mixin each, and afterwards the trainer is an ordinary one again. Hooks alone cannot do this:

- None runs before a batch is fetched, which is where a boundary is.
- Lightning infers from its counters where a checkpoint was taken, and so loses validations and scheduler steps.
- By a callback's ``setup``, Lightning has started the other ranks, prepared the data and opened the loggers. So while
  one of the callbacks exists, ``Trainer.fit`` is wrapped. The wrapper passes any trainer without them straight through.

``Trainer.test`` and ``validate`` are wrapped in the same way, to record their results. Importing patches nothing.

The price is a bounded range of Lightning versions. ``versions.py`` has every difference between them, and the list of
private names that is checked at start-up. ``compat.py`` joins each mixin to the package that the trainer comes from.
"""
