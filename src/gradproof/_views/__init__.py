"""Views of a report, drawn from its plain data."""
