"""Turn keywords and Dask's configuration into one checked description of a job."""
