"""Structured configs, their checks, and what must be kept out of anything written."""
