"""The run folder, projected into MLflow."""
