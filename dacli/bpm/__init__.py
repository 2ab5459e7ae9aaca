"""Fault diagnosis of beam position monitors, from turn-by-turn kicks or orbit archives."""
