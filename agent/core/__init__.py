"""The decisions of one node: events and the time go in, and actions come out. It has no I/O, clock or thread."""
