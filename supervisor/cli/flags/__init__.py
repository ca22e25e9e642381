"""Parses and checks the flags that several commands share."""
