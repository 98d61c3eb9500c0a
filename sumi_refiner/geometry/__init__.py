"""Boxes, frames, tangent planes and mirrors. Nothing here learns."""
