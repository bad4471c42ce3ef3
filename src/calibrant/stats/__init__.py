"""Statistical inference that several features share: intervals, variances and regression."""
