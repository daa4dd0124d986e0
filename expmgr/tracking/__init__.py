"""A run folder, projected into MLflow."""
