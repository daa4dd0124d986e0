"""All that touches torch and Lightning."""
