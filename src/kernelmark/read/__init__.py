"""Files in: traces become columns, and every source of labels becomes graphs."""
