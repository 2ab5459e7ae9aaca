import pytest


@pytest.fixture(autouse=True)
def skip_image_encoding(monkeypatch):
    """Build the figures but write empty images, where a spec in configs/ encodes the same plots."""
    monkeypatch.setattr("dacli.report.figures._encode_figure", lambda figure, plot_format: b"")
