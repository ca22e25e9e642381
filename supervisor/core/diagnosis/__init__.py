"""Diagnosis: turns what the ranks show into a verdict, with the rules in `core/rules`."""
