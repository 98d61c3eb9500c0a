"""Benchmarks, folders of shapes and simulated scans."""
