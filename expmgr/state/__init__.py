"""Captures and restores the state of a training, as a list of named parts."""
