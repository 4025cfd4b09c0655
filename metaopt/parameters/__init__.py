"""The trained parameters: where their elements lie, and which rank updates which."""
