"""The stored form of a model's records, in its file and in fingerprints."""

import json
from dataclasses import dataclass
from typing import Any

from totalvi._utils.record_format import RecordFormat
from totalvi.data import Schema, SetupConfig
from totalvi.module import DataDimensions, ModuleConfig

MODULE_CONFIG_FORMAT = RecordFormat(
    ModuleConfig,
    "Settings",
    (
        "n_latent",
        "gene_dispersion",
        "protein_dispersion",
        "latent_distribution",
        "use_observed_lib_size",
        "recipe",
        "n_hidden",
        "dropout_rate",
        "n_layers_decoder",
        "hides_proteins",
        "shares_background",
    ),
    {"hides_proteins": "masks_proteins"},
)
DIMENSIONS_FORMAT = RecordFormat(
    DataDimensions,
    "Shape",
    ("n_genes", "n_proteins", "n_levels", "n_continuous", "earlier_levels", "n_labels"),
    {"n_levels": "level_counts", "earlier_levels": "previous_level_counts"},
)
SCHEMA_FORMAT = RecordFormat(
    Schema,
    "Schema",
    (
        "genes",
        "proteins",
        "levels",
        "continuous_scaling",
        "zero_filled",
        "absent_genes",
        "absent_proteins",
        "needed_proteins",
        "renamed_batches",
        "labels",
        "has_missing_rna",
    ),
    {"needed_proteins": "required_proteins"},
)
SETUP_FORMAT = RecordFormat(
    SetupConfig,
    "Layout",
    (
        "protein_key",
        "rna_modality",
        "rna_layer",
        "protein_layer",
        "protein_names_key",
        "gene_mask_key",
        "batch_key",
        "categorical_keys",
        "continuous_keys",
        "zeros_are_counts",
        "protein_mask_key",
        "isotype_controls",
        "ambient",
        "background_prior",
        "sample_key",
        "labels_key",
        "unlabeled_categories",
        "keep_protein_only",
    ),
)
_ALL_FORMATS: list[RecordFormat[Any]] = [
    MODULE_CONFIG_FORMAT,
    DIMENSIONS_FORMAT,
    SCHEMA_FORMAT,
    SETUP_FORMAT,
]
FORMATS_BY_TYPE = {record_format.record_type: record_format for record_format in _ALL_FORMATS}


_FORMAT4_KEYS = {
    "sample_key",
    "labels_key",
    "unlabeled_categories",
    "keep_protein_only",
    "labels",
    "has_missing_rna",
    "n_labels",
}


@dataclass(frozen=True)
class _Format3Record:
    """A record with the `repr` that format 3 hashed."""

    record: object

    def __repr__(self) -> str:
        record_format = FORMATS_BY_TYPE[type(self.record)]
        values = record_format.encode(self.record)
        items = (
            f"{key}={value!r}" for key, value in values.items() if value or key not in _FORMAT4_KEYS
        )
        return f"{record_format.stored_name}({', '.join(items)})"


def _encode_value(value: object) -> object:
    record_format = FORMATS_BY_TYPE.get(type(value))
    return repr(value) if record_format is None else record_format.encode(value)


def serialize_for_fingerprints(values: tuple[Any, ...] | list[Any]) -> list[bytes]:
    """Return `values` as canonical JSON, and as the text that format 3 hashed.

    A checkpoint or a study is written with the digest of the first; either is accepted on reading.
    """
    canonical = json.dumps(values, sort_keys=True, separators=(",", ":"), default=_encode_value)
    format3_values = (
        _Format3Record(value) if type(value) in FORMATS_BY_TYPE else value for value in values
    )
    return [canonical.encode(), repr(type(values)(format3_values)).encode()]
