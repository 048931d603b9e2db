"""Engine folders and plans: writing today's format, and one reader for each format."""
