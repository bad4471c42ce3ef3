"""Date parsing, period encoding and samples with a time for each row."""
