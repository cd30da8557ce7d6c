"""Turning arrays, tables and files into checked datasets."""
