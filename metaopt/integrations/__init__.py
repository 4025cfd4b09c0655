"""Other projects' trainers on top of `compose`. Each module imports its trainer's package."""
