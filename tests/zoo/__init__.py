"""Tiny copies of the models of transformers and diffusers, and batches to train them on."""
