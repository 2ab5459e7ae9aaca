"""Simulated data with a known ground truth."""
