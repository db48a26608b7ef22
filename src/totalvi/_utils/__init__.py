"""General utilities. Import them from their modules, which load only what they need."""
