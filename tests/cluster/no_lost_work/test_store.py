"""Finished work is on disk, so it outlives its job and needs none to hold it."""
