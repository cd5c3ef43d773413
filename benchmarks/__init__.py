"""Developers' measurements. Not part of the wheel."""
