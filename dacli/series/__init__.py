"""Forecasting one series of one or more columns, with a network trained on its start."""
