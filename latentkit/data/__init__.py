"""Arrays, tables and files in; checked rows out."""
