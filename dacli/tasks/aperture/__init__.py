"""Dynamic aperture from tracked data: curves, predict, plan and forecast."""
