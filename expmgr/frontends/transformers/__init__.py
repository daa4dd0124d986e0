"""The front end for the transformers Trainer and its subclasses, such as those of TRL."""
