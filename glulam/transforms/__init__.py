"""Steps on a finished model: quantizing it and sharding it."""
