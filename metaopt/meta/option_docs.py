"""The meanings of options that several members have."""

BUCKET_MB = (
    "Gradients travel in buckets of up to this many MiB. A larger tensor has one to itself. Under "
    "sharding, a bucket above 2 MiB also holds at most an eighth of the trained weights."
)
REPLICA_SIZE = (
    "Ranks that share one model. 1 is as few as the other axes need, and 'node' is each host."
)
COMM_DTYPE = "Send the block's change in fewer bits. Each replica then keeps a whole anchor."
