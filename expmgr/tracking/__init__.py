"""The run folder, projected into MLflow. Only ``store`` and ``projection`` import it."""
