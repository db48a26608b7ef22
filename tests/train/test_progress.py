from helpers import create_model


def test_progress_bar_shows_remaining_time(mdata, capsys):
    create_model(mdata).train(2)
    output = capsys.readouterr()
    assert "100%" in output.err
    assert "left, validation loss" in output.err
    assert not output.out
