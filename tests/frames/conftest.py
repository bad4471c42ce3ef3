"""Dask and Spark fixtures for the data frame tests."""

from engines import cluster, spark

__all__ = ["cluster", "spark"]
