"""Elementwise formulas: tracing them, their derivatives, and the layouts of a gate."""
