"""How the ranks talk to each other."""
