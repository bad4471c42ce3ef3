"""Self-contained HTML reports, with no scripts and no external resources."""
