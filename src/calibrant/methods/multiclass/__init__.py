"""The multiclass default method, and the empirical Bayes solver that the affine methods share."""
