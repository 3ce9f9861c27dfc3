"""Dask's side of a cluster. No other package touches Dask's internals."""
