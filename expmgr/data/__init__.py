"""The user's loaders, read so that batch n of epoch e is the same however the process came to it."""
