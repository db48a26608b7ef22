from dataclasses import dataclass, fields, replace

import pytest

from totalvi._utils.record_format import RecordFormat
from totalvi.data import SetupConfig
from totalvi.model.persistence._stored_records import FORMATS_BY_TYPE, serialize_for_fingerprints
from totalvi.train._schedule import SCHEDULE_FORMAT


@pytest.mark.parametrize("record_format", [*FORMATS_BY_TYPE.values(), SCHEDULE_FORMAT])
def test_every_field_has_a_stored_key(record_format):
    attribute_names = map(record_format.get_attribute_name, record_format.stored_keys)
    assert sorted(attribute_names) == sorted(
        field.name for field in fields(record_format.record_type)
    )


def test_renamed_attribute_keeps_its_stored_key():
    @dataclass
    class Record:
        gene_count: int

    record_format = RecordFormat(Record, "Record", ("n_genes",), {"n_genes": "gene_count"})
    assert record_format.encode(Record(3)) == {"n_genes": 3}
    assert record_format.decode({"n_genes": 3}) == Record(3)


def test_fingerprint_depends_on_values_and_not_on_their_order():
    setup = SetupConfig("prot", ambient={"": {"CD3": 1.0, "CD4": 2.0}})
    reordered = replace(setup, ambient={"": {"CD4": 2.0, "CD3": 1.0}})
    changed = replace(setup, ambient={"": {"CD3": 1.0, "CD4": 3.0}})
    texts = [serialize_for_fingerprints([record])[0] for record in (setup, reordered, changed)]
    assert texts[0] == texts[1] != texts[2]
