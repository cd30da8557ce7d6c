"""Inference in Markov chains of any lengths: many stretches side by side, a cache-sized slice at a time."""
