"""The keys of the counts and covariates in an AnnData or MuData."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from anndata import AnnData
from mudata import MuData

from totalvi._utils.names import check_choice, format_names, to_name_list
from totalvi.data.keys import HASHTAGS, RNA

type Container = AnnData | MuData
type Keys = str | Iterable[str] | None

DEFAULT_MODALITY_NAMES = {
    "RNA": {"rna", "gex", "gene expression", "gene_expression"},
    "protein": {
        *("prot", "protein", "proteins", "protein_expression", "protein_counts"),
        *("adt", "ab", "antibody", "antibody capture"),
    },
}
_MODALITY_ARGUMENTS = (
    "rna_layer",
    "protein_layer",
    "batch_key",
    "categorical_covariate_keys",
    "continuous_covariate_keys",
    "sample_key",
    "labels_key",
)


@dataclass(frozen=True)
class SetupConfig:
    """The setup arguments. In a MuData, an `obs` key may be written ``"modality:key"``."""

    protein_key: str
    """The protein modality of a MuData, or the `obsm` entry of an AnnData."""
    rna_modality: str | None = None
    """`None` for an AnnData."""
    rna_layer: str | None = None
    protein_layer: str | None = None
    protein_names_key: str | None = None
    gene_mask_key: str | None = None
    batch_key: str | None = None
    categorical_keys: list[str] = field(default_factory=list)
    continuous_keys: list[str] = field(default_factory=list)
    zeros_are_counts: bool = False
    """Whether a protein that is zero in a whole batch is always treated as measured."""
    protein_mask_key: str | None = None
    """The layer, or the `obsm` entry of an AnnData, with the mask of measured protein counts."""
    isotype_controls: list[str] = field(default_factory=list)
    ambient: dict[str, dict[str, float]] = field(default_factory=dict)
    """Mean counts in empty droplets, by batch and protein. The batch ``""`` is the default."""
    background_prior: dict[str, dict[str, float]] = field(default_factory=dict)
    """The user-specified mean background in cells, in the format of `ambient`."""
    sample_key: str | None = None
    """The column of biological replicates. It is not a covariate of the networks."""
    labels_key: str | None = None
    unlabeled_categories: list[str] = field(default_factory=list)
    keep_protein_only: bool = False
    """Whether to keep cells without RNA also in batches whose other cells have RNA."""

    def __post_init__(self) -> None:
        keys = [*to_name_list(self.batch_key), *self.categorical_keys, *self.continuous_keys]
        if duplicate_keys := sorted({key for key in keys if keys.count(key) > 1}):
            raise ValueError(
                "Duplicate keys in `batch_key` and the covariate keys: "
                f"{format_names(duplicate_keys)}. Pass each key once."
            )

    @property
    def has_explicit_mask(self) -> bool:
        """Whether `zeros_are_counts` or `protein_mask_key` specifies which zeros are measured."""
        return self.zeros_are_counts or self.protein_mask_key is not None

    def get_protein_mapping(self, container: Container) -> Mapping[str, Any]:
        """Return the mapping that `protein_key` indexes: `obsm` or `mod`."""
        return container.obsm if self.rna_modality is None else container.mod

    def is_compatible(self, container: object) -> bool:
        """Return whether `container` has the type, AnnData or MuData, that this setup describes."""
        return isinstance(container, AnnData if self.rna_modality is None else MuData)


def find_default_name(
    kind: str, available_names: Iterable[str], *, location: str, argument: str
) -> str:
    names = list(available_names)
    matches = [name for name in names if name.casefold() in DEFAULT_MODALITY_NAMES[kind]]
    if len(matches) != 1:
        raise ValueError(
            f"Cannot determine which of {location} ({format_names(names, 12)}) holds the {kind} "
            f"counts. Specify it with {argument}."
        )
    return matches[0]


def _get_single_key(keys: Keys, argument: str) -> str | None:
    names = to_name_list(keys)
    if len(names) > 1:
        hint = ", or pass the others as `categorical_covariate_keys`" * (argument == "batch_key")
        raise ValueError(
            f"`{argument}` must name one column of `obs`, got {format_names(names)}. Join the "
            f"columns into one{hint}."
        )
    return names[0] if names else None


def create_anndata_setup(
    adata: AnnData,
    *,
    protein_expression_obsm_key: str | None = None,
    protein_names_uns_key: str | None = None,
    batch_key: str | None = None,
    layer: str | None = None,
    categorical_covariate_keys: Keys = None,
    continuous_covariate_keys: Keys = None,
    gene_mask_key: str | None = None,
    protein_mask_key: str | None = None,
    sample_key: str | None = None,
    labels_key: str | None = None,
    unlabeled_category: Any = None,
    keep_protein_only: bool = False,
) -> SetupConfig:
    """Create a `SetupConfig` from the arguments of `setup_anndata`."""
    if not isinstance(adata, AnnData):
        raise TypeError(
            f"`adata` must be an AnnData, got {type(adata).__name__}. Use `setup_mudata` for a "
            "MuData."
        )
    protein_key = protein_expression_obsm_key or find_default_name(
        "protein",
        adata.obsm,
        location="the `obsm` entries",
        argument="`protein_expression_obsm_key`",
    )
    return SetupConfig(
        protein_key=protein_key,
        rna_layer=layer,
        protein_names_key=protein_names_uns_key,
        gene_mask_key=gene_mask_key,
        protein_mask_key=protein_mask_key,
        batch_key=_get_single_key(batch_key, "batch_key"),
        categorical_keys=to_name_list(categorical_covariate_keys),
        continuous_keys=to_name_list(continuous_covariate_keys),
        sample_key=_get_single_key(sample_key, "sample_key"),
        labels_key=_get_single_key(labels_key, "labels_key"),
        unlabeled_categories=to_name_list(unlabeled_category),
        keep_protein_only=bool(keep_protein_only),
    )


def is_protein_only(mdata: MuData) -> bool:
    """Return whether `mdata` has proteins, and no other modality than hashtags."""
    names = {name.casefold() for name in mdata.mod} - {HASHTAGS}
    return bool(names) and names <= DEFAULT_MODALITY_NAMES["protein"]


def find_modality(mdata: MuData, argument: str, modalities: Mapping[str, str | None] | None) -> str:
    """Return the specified or default modality for ``"rna_layer"`` or ``"protein_layer"``."""
    if argument == "rna_layer" and not (modalities or {}).get(argument) and is_protein_only(mdata):
        return RNA
    name = (modalities or {}).get(argument) or find_default_name(
        "RNA" if argument == "rna_layer" else "protein",
        mdata.mod,
        location="the modalities",
        argument=f"`modalities={{{argument!r}: ...}}`",
    )
    check_choice(name, mdata.mod, description="modality")
    return name


def create_mudata_setup(
    mdata: MuData,
    *,
    rna_layer: str | None = None,
    protein_layer: str | None = None,
    batch_key: str | None = None,
    categorical_covariate_keys: Keys = None,
    continuous_covariate_keys: Keys = None,
    modalities: Mapping[str, str | None] | None = None,
    gene_mask_key: str | None = None,
    protein_mask_key: str | None = None,
    sample_key: str | None = None,
    labels_key: str | None = None,
    unlabeled_category: Any = None,
    keep_protein_only: bool = False,
) -> SetupConfig:
    """Create a `SetupConfig` from the arguments of `setup_mudata`."""
    if not isinstance(mdata, MuData):
        raise TypeError(
            f"`mdata` must be a MuData, got {type(mdata).__name__}. Use `setup_anndata` for an "
            "AnnData."
        )
    modality_by_argument = modalities or {}
    for argument, modality in modality_by_argument.items():
        check_choice(argument, _MODALITY_ARGUMENTS, description="key of `modalities`")
        if modality is not None:
            check_choice(modality, mdata.mod, description="modality")

    def qualify_keys(argument: str, keys: Keys) -> list[str]:
        prefix = f"{modality_by_argument[argument]}:" if modality_by_argument.get(argument) else ""
        return [prefix + key.removeprefix(prefix) for key in to_name_list(keys)]

    rna, protein = (
        find_modality(mdata, argument, modality_by_argument) for argument in _MODALITY_ARGUMENTS[:2]
    )
    if rna == protein:
        raise ValueError(f"`modalities` names {rna!r} for both RNA and protein. Name one for each.")
    return SetupConfig(
        protein_key=protein,
        rna_modality=rna,
        rna_layer=rna_layer,
        protein_layer=protein_layer,
        gene_mask_key=gene_mask_key,
        protein_mask_key=protein_mask_key,
        batch_key=_get_single_key(qualify_keys("batch_key", batch_key), "batch_key"),
        categorical_keys=qualify_keys("categorical_covariate_keys", categorical_covariate_keys),
        continuous_keys=qualify_keys("continuous_covariate_keys", continuous_covariate_keys),
        sample_key=_get_single_key(qualify_keys("sample_key", sample_key), "sample_key"),
        labels_key=_get_single_key(qualify_keys("labels_key", labels_key), "labels_key"),
        unlabeled_categories=to_name_list(unlabeled_category),
        keep_protein_only=bool(keep_protein_only),
    )
