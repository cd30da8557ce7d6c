"""What users call: `fit`, `select` and the objects that they return."""
