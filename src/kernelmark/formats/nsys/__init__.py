"""The SQLite exports and the reports of Nsight Systems."""
