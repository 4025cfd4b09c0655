"""Where a model's first values come from: files, the Hugging Face hub, or its initialisers."""
