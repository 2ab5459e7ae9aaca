"""Configs: the YAML spec of a run, its overrides and its validation."""
