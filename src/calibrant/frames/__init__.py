"""Operations that run inside pandas, Polars, Arrow, DuckDB, Dask and Spark."""
