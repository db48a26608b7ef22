"""Each antibody's target, encoding gene and role, from its name and the user's annotations."""

from collections.abc import Iterable

import pandas as pd

from totalvi._antibodies.antigens import load_antigens
from totalvi._antibodies.gene_names import GeneIndex
from totalvi._antibodies.names import Antibody, parse_panel
from totalvi._antibodies.roles import parse_flags
from totalvi.data import keys
from totalvi.data.matrix import load_table
from totalvi.data.setup._antibody_roles import get_protein_var
from totalvi.data.setup._config import Container, SetupConfig

_USER_OVERRIDABLE_COLUMNS = [keys.ENCODING_GENE, keys.ISOTYPE_CONTROL, keys.HASHTAG, keys.CLONE]


def get_rna_var(container: Container, setup: SetupConfig) -> pd.DataFrame:
    """Return the `var` table of the RNA."""
    rna = container if setup.rna_modality is None else container.mod.get(setup.rna_modality)
    return pd.DataFrame(index=pd.Index([], dtype=str)) if rna is None else load_table(rna.var)


def _infer_species(table: pd.DataFrame, gene_index: GeneIndex) -> pd.Series:
    """Return each antibody's species, from its name if the RNA matches, else from the panel."""
    symbols = {*gene_index.names_by_symbol, *table["gene"]} - {""}
    all_genes = load_antigens()[["human", "mouse"]]
    table_matches = all_genes.isin(symbols).sum()
    # Both species qualify with a two-genome reference, and without RNA.
    candidates = table_matches.index[2 * table_matches >= table_matches.max()]
    panel_genes = all_genes.reindex(table["target"], fill_value="")
    votes = {
        species: (
            panel_genes[species].isin(symbols).sum(),
            species in candidates,
            (table["species"] == species).sum(),
            (panel_genes[species] != "").sum(),
        )
        for species in all_genes
    }
    return table["species"].where(
        table["species"].isin(candidates), max(votes, key=votes.__getitem__)
    )


def find_species(container: Container, setup: SetupConfig, proteins: Iterable[str]) -> str:
    """Return ``"human"`` or ``"mouse"``, from the names of the genes and of `proteins`."""
    table = pd.DataFrame(parse_panel(proteins), columns=Antibody._fields)
    return str(_infer_species(table, GeneIndex(get_rna_var(container, setup))).mode().iloc[0])


def describe_antibodies(
    annotations: pd.DataFrame, rna_var: pd.DataFrame, species: str | None, *, overwrite: bool
) -> pd.DataFrame:
    """Return each antibody's target, gene and role. `annotations` is indexed by antibody name."""
    names = annotations.index.astype(str)
    original_names = annotations.get(keys.ORIGINAL_NAME, pd.Series(names)).astype(object)
    spellings = [
        original_name if isinstance(original_name, str) else current_name
        for original_name, current_name in zip(original_names, names, strict=True)
    ]
    antibodies = parse_panel(spellings, annotations.get("gene_ids"))
    table, gene_index = pd.DataFrame(antibodies, names, Antibody._fields), GeneIndex(rna_var)
    table["species"] = species or _infer_species(table, gene_index)
    is_human = table.pop("species") == "human"
    # The mouse's alleles are spelled like a duplicate name with a numeric suffix.
    is_duplicate = is_human & table["target"].isin(["CD45.1", "CD45.2", "CD90.1", "CD90.2"])
    table.loc[is_duplicate, "barcode"] = table["target"].str[-1]
    table.loc[is_duplicate, "target"] = table["target"].str[:-2]
    user_columns = annotations[
        [] if overwrite else annotations.columns.intersection(_USER_OVERRIDABLE_COLUMNS)
    ]
    for key in user_columns.columns.intersection([keys.ISOTYPE_CONTROL, keys.HASHTAG]):
        table[key] = parse_flags(user_columns[key]).set_axis(names).fillna(table[key]).astype(bool)

    entries = load_antigens().reindex(table["target"]).set_axis(names)
    symbols = entries["human"].where(is_human, entries["mouse"]).fillna("")
    symbols = symbols.where(symbols != "", table["gene"])
    is_unlisted = entries["exact"].isna() & (symbols == "")
    genes = [
        gene_index.find_name(symbol) or ("" if unlisted else symbol)
        for symbol, unlisted in zip(
            symbols.mask(is_unlisted, table["target"]), is_unlisted, strict=True
        )
    ]
    table["gene"] = pd.Series(genes, names).mask(table["isotype_control"] | table["hashtag"], "")
    table["gene_is_exact"] = entries["exact"].ne(False) & (table["gene"] != "")
    for key in user_columns.columns.intersection([keys.ENCODING_GENE, keys.CLONE]):
        values = user_columns[key].astype(object).set_axis(names)
        table[key] = values.where(values.notna(), table[key]).astype(table[key].dtype)
    return table.assign(**{keys.ORIGINAL_NAME: spellings})


def describe_antigens(
    container: Container, setup: SetupConfig, proteins: Iterable[str], *, include_isoforms: bool
) -> pd.DataFrame:
    """Return each protein's ``gene``, and whether its antigen ``is_pan_leukocyte``.

    The gene is ``var["gene"]``, else the one for the protein's name, else ``""``. Without
    `include_isoforms`, an antibody to one isoform or allele has no gene, since the RNA counts are
    summed over all of them.
    """
    annotations = get_protein_var(container, setup)
    annotations = annotations.filter([keys.ENCODING_GENE, keys.ORIGINAL_NAME]).reindex(
        list(proteins)
    )
    table = describe_antibodies(annotations, get_rna_var(container, setup), None, overwrite=False)
    antigens = load_antigens()
    isoforms = [] if include_isoforms else antigens.index[antigens["isoform"]]
    return pd.DataFrame(
        {
            "gene": table[keys.ENCODING_GENE].mask(table["target"].isin(isoforms), ""),
            "is_pan_leukocyte": table["target"].isin(antigens.index[antigens["pan_leukocyte"]]),
        }
    )
