"""The front end for Lightning's Trainer, under either of its package names. Nothing else imports Lightning."""
