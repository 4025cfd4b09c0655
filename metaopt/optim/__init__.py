"""Update rules and their arithmetic, on plain tensors."""
