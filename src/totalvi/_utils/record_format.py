"""The keys under which a dataclass is stored, independent of its Python names."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class RecordFormat[Record]:
    """Convert between instances of `record_type` and JSON objects."""

    record_type: type[Record]
    stored_name: str
    stored_keys: tuple[str, ...]
    """Part of the file format: changing one requires a migration."""
    attribute_names: Mapping[str, str] = field(default_factory=dict)
    """By stored key, for the attributes whose name differs from it."""

    def get_attribute_name(self, key: str) -> str:
        """Return the name of the attribute that is stored under `key`."""
        return self.attribute_names.get(key, key)

    def encode(self, record: Record) -> dict[str, Any]:
        """Return the values of `record` by stored key."""
        return {key: getattr(record, self.get_attribute_name(key)) for key in self.stored_keys}

    def decode(self, values: Mapping[str, Any]) -> Record:
        """Return the record for `values`, which must have every stored key."""
        arguments = {self.get_attribute_name(key): values[key] for key in self.stored_keys}
        return self.record_type(**arguments)
