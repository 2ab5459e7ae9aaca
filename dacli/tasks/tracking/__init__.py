"""Planned tracking of Xsuite lines or of a Python function."""
