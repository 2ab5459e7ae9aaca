"""Slow orbit archives: closed-orbit readings with time stamps, in place of turns."""
