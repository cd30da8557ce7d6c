"""The easy way to write a family: one row, one component, no weights and no padding."""
