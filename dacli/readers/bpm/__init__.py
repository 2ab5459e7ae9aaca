"""Readers and writers of BPM data, optics models and BPM lists. `kicks.py` lists the data formats."""
