from totalvi._antibodies.antigens import load_antigens, normalize_name


def test_isoforms_are_not_pan_leukocyte():
    table = load_antigens()
    assert table.loc[["CD45", "B2M", "HLA-ABC"], "pan_leukocyte"].all()
    assert not (table["isoform"] & (table["pan_leukocyte"] | table["exact"])).any()


def test_normalized_aliases_are_unique_across_targets():
    table = load_antigens()
    spellings = [
        {*map(normalize_name, [name, *row.aliases.split()])} for name, row in table.iterrows()
    ]
    assert sum(map(len, spellings)) == len(set().union(*spellings))
