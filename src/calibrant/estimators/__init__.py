"""The public calibrators: scikit-learn estimators that delegate to `calibrant.methods`."""
