"""All that runs a transformers model: `accelerate`, and measuring what a scheme costs."""
