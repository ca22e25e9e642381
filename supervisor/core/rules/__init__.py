"""One module for each kind of verdict. A rule reads a snapshot and its waits, and returns values."""
