import numpy as np
from helpers import TRAIN_OPTIONS, create_model


def test_split_follows_explicit_indices_or_row_order(mdata):
    model = create_model(mdata)
    model.train(1, external_indexing=[np.arange(100, 200), np.arange(10)], **TRAIN_OPTIONS)
    assert (list(model.train_indices), list(model.validation_indices)) == (
        list(range(100, 200)),
        list(range(10)),
    )
    model.train(1, train_size=0.5, validation_size=0.25, shuffle_set_split=False, **TRAIN_OPTIONS)
    assert list(model.test_indices) == list(range(180, 240))
