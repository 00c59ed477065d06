"""Reading of user-supplied tables, and assignment of patients to data splits."""
