"""Dimensionality reduction, clustering, outlier and novelty detection, and latent-space surrogates."""
