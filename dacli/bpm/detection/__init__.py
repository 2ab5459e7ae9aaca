"""A detector of faulty channels in any (channels, samples) array whose rows share a few modes of motion."""
