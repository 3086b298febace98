"""Each table, described once: its lines, its columns and the sentences around it."""
