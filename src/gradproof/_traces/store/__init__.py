"""A trace on disk, and its steps in memory. docs/trace-format.md describes the files."""
