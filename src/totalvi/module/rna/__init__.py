"""RNA counts and their likelihood."""
