"""The numbers of `analyse`, put into words, tables and files."""
