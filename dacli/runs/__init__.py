"""A run, from a raw config to its directory, and the files that it stores."""
