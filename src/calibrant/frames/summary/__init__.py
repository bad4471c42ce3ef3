"""Mergeable summaries and row samples of tables that are too large to load."""
