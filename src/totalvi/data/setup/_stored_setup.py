"""A record in `uns` of where a fit found its data, for the functions that take no model."""

from totalvi.data import keys
from totalvi.data.setup._config import Container, SetupConfig
from totalvi.data.setup._discovery import discover_setup
from totalvi.data.setup._obs import has_column

_FIELDS = (
    "protein_key",
    "rna_modality",
    "rna_layer",
    "protein_layer",
    "protein_names_key",
    "protein_mask_key",
    "batch_key",
    "sample_key",
)


def record_setup(container: Container, setup: SetupConfig) -> None:
    """Write the keys of `setup` to `container`, where they survive subsetting and saving."""
    container.uns[keys.SETUP] = {
        field: value for field in _FIELDS if (value := getattr(setup, field)) is not None
    }


def read_stored_setup(container: Container) -> SetupConfig:
    """Return the recorded keys that `container` still has, and the default ones for the rest."""
    record = getattr(container, "uns", {}).get(keys.SETUP, {})
    stored = [SetupConfig(**record)] if record else []
    default = SetupConfig(keys.PROTEIN, keys.RNA, protein_names_key="protein_names")
    return discover_setup(container, [*stored, default])


def find_sample_key(container: Container) -> str | None:
    """Return the recorded column of replicates, else ``"sample"``, else that of the batches."""
    record = container.uns.get(keys.SETUP, {})
    candidates = record.get("sample_key"), keys.SAMPLE, record.get("batch_key")
    return next((key for key in candidates if key and has_column(container, key)), None)
