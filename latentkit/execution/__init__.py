"""Running a function over all rows: they are divided among threads or devices, then into windows and blocks."""
