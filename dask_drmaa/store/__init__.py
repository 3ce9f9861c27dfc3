"""The store's files: how results are written there, and which space they take.

This package knows no scheduler. ``control.results`` decides what is stored, and when.
"""
