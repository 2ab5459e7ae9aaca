"""The task `signals`: early warning on any table of signals."""
