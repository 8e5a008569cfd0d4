"""The operators. Inside each folder, the files are named after the roles."""
