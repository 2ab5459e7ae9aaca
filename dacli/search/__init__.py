"""Grid search: expand a grid, schedule its trials, journal and rank them."""
