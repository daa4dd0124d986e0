"""What names a run, and whether a launch may go on with the run that it names."""
