"""Batch systems: their jobs, their options, their commands and their libdrmaa. No Dask."""
