"""Faulty beam position monitors, and outliers in tables of features."""
