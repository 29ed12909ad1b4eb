"""A module and example inputs to a `Graph`."""

from shardwright.capture.trace import Capture, Tracer

__all__ = ["Capture", "Tracer"]
