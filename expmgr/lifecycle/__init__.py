"""An attempt from claim to outcome, and whether another follows. Nothing here needs torch."""
