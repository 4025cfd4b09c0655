"""From a strategy to the stack that applies. Nothing here needs a running job."""
