"""Reading tables from files, in the many forms in which people and programs save them."""
