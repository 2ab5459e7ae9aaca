"""Readers of archiver exports and of tables of signals."""
