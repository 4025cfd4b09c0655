"""What only gloo or shared memory needs."""
