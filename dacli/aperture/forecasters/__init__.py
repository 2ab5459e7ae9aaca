"""Forecasters of DA against turns.

To add one, write a module with a `base.Forecaster`, as in `baselines.py`. Then, in `settings.py`, write a
settings class whose `FORECASTER` names it, and add that class to `ModelSettings`.
"""
