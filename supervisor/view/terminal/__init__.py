"""How reports and evidence read in a terminal. The commands that fetch them are in `cli`."""
