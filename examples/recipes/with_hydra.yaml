name: ???
steps: 30
save_every: 5

hydra:
  run:
    # The default holds the time of day, so each attempt would get a new folder, with no checkpoint in it.
    dir: runs/${name}
