"""The state that no ``state_dict`` holds: generators, modes, metrics, and the way back to the last boundary."""
