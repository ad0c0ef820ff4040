"""Neighbours, sampling, graphs, segments, local planes and transforms."""
