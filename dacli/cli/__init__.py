"""The command line: it turns flags into a call of the Python API, and prints the result."""
