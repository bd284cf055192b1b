"""Recorded experience: reading it, checking it, and writing it."""
