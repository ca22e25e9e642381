"""Finds jobs and asks their supervisors."""
