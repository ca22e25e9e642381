"""The part that decides. Events and the time go in, actions come out: no I/O, clock, thread or gRPC.

`job` is the state machine of recovery. It asks `watch`, which gathers looks into a `snapshot` and has
`diagnosis` run the `rules` on it. The rules return values, and `wording` puts those into words.
"""
