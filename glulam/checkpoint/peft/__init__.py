"""LoRA adapters as PEFT saves them, and what they make of a model of ours."""
