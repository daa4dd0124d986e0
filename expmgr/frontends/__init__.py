"""The ways in: each tells the engine where a training stands, and puts a saved state back."""
