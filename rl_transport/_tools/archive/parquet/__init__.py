"""Archives as Parquet. Only this package imports pyarrow."""
