"""Early warning on any signals: learn a reference period, and test later rows against it."""
