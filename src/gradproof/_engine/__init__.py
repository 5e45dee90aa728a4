"""The one engine: it records a run of user code, and replays the record in float64."""
