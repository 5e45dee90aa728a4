"""The tape, which records each operator of a real run, and the shadow, which replays the tape in float64.

Read `tape.py` first: it has the data, and defines the words that the other files use. `recorder.py` is where a tape
is made, and `replay.py` is where one is run.
"""
