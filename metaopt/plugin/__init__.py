"""What a meta-optimizer is made from."""
