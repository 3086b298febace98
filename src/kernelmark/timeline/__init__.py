"""The rows and spans of a timeline, in no file format."""
