"""Rows, profiles and camera frames: reduce, cluster, surrogate and apply."""
