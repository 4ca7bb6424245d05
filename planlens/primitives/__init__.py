"""What a model does with prompts. Every analysis is a composition of these."""
