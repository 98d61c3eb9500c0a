"""The layers that the refiner and the completion network are built from."""
