from helpers import subset_mudata, to_dense_frame

from totalvi import TOTALVI


def test_prepare_query_mudata_pads_in_place(model, mdata):
    query = subset_mudata(mdata, range(240), genes=slice(None, 4, -1))
    TOTALVI.prepare_query_mudata(query, model)
    expected = to_dense_frame(mdata["rna"])
    expected.iloc[:, :5] = 0
    assert to_dense_frame(query["rna"]).equals(expected)
    assert query["rna"].obs.equals(mdata["rna"].obs)
