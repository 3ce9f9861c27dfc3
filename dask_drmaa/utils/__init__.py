"""Small helpers that know nothing of Dask or of batch systems."""
