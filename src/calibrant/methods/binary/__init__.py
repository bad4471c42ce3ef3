"""The binary default method: Bayesian model averaging of logistic models of outcome on score."""
