"""Readers of dynamic aperture (DA) curves and particle survival data.

`formats` loads tables and passes each to the module of its format, which returns `Records`. `configurations`
groups these by seed and working point, `scans` turns particles into scans, and `study` builds the `Study`.
To add a format, define a `Format` as `sixtrack` does, and list it in `formats.FORMATS`.
"""
