"""Times vmapnets against other ways of training many small networks."""
