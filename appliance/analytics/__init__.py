"""Usage in Parquet, and DuckDB over it."""
