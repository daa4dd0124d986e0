"""From a captured state to committed files, and back."""
