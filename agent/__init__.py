"""The part that acts: one per node. It hosts the workers and their store, watches them and stops them."""
