"""The tape, which records each operator of a real run, and the shadow, which replays the tape in float64."""
