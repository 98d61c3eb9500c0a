"""The recipe of the bundled refiner: train small hosts, collect their mistakes, and learn to mend them."""
