"""The contract between a model and the engine."""
