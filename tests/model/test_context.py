from totalvi.model import read_context


def test_read_context_returns_snapshot(model, mdata):
    context, expected = read_context(model, mdata), model.get_latent_representation(mdata)
    mdata["prot"].X[0] += 100
    assert (model.get_latent_representation(context) == expected).all()
    assert (model.get_latent_representation(mdata)[0] != expected[0]).any()
