"""Detection of unmeasured proteins that were filled with zeros."""

from helpers import copy_with_value, create_model


def test_rare_protein_is_measured_unless_batch_is_all_zero(mdata):
    is_second_batch = (mdata["rna"].obs["batch"] == "batch2").to_numpy()
    rare_protein_mdata = copy_with_value(mdata, "prot", slice(4, None), 0, 0)
    assert create_model(
        copy_with_value(rare_protein_mdata, "prot", is_second_batch, 0, 0)
    ).module.panels.all()
    empty_batch_mdata = copy_with_value(rare_protein_mdata, "prot", is_second_batch, slice(None), 0)
    assert not create_model(empty_batch_mdata).module.panels[1].any()
