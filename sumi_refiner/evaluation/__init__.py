"""Scoring models and saved predictions. The public names are those of `sumi_refiner.training`."""
