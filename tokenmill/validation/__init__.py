"""Checks, figures and the report."""
