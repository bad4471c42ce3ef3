"""The diagnosis of several models of the same outcomes, with their paired differences."""
