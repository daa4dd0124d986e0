"""What has happened to a run, worked out from its files."""
