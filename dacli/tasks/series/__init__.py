"""Forecasting a time series with an echo state network."""
