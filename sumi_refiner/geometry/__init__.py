"""Boxes, shapes, frames, tangent planes and mirrors. Nothing here learns."""
