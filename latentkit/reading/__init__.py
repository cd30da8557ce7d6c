"""Reading data into the form that a particular model needs."""
