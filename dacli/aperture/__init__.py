"""Dynamic aperture: curves, forecasters and their scores."""
