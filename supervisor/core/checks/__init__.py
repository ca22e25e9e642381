"""Finds the faults that make no noise, while the job runs on."""
