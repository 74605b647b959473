"""``@cases``: from a file to records, and from a record to a test."""
