"""Ways to divide rows among components, for the starts and moves of a search. All of it is NumPy."""
