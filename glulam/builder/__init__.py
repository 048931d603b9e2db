"""Making engines: from a module with `build`, or from a network of your own with `Builder`."""

from glulam.builder.decoders import BuildConfig
from glulam.builder.modules import build
from glulam.builder.networks import Builder, BuilderConfig

__all__ = ["BuildConfig", "Builder", "BuilderConfig", "build"]
