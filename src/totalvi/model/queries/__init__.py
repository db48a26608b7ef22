"""The model's query methods, as mixins."""
