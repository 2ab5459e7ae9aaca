"""Input files, each format to a plain dataclass."""
