"""Markov chains: inference in sequences of any lengths, transition probabilities, and their starts and moves."""
