"""Text, HTML and JSON formatting of values, tables and results."""
