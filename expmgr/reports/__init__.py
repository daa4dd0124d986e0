"""A run's history for people: words, JSON and the history page."""
