"""Adapters for scvi-tools' arguments, registry and utilities."""
