"""The report of a run, and its output as terminal text, figures and an HTML page."""
