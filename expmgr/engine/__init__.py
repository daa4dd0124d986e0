"""When to save and when to leave, settled among the ranks. It knows no trainer, only an adapter."""
