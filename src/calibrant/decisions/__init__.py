"""Decision analyses: backtests of rating grades, decision curves and abstention."""
