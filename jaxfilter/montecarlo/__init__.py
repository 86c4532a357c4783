"""Methods that draw at random, each for one series."""
