"""What checkpoints and exports need in order to outlast a loss of power."""

import os
from pathlib import Path


def sync(*paths: Path) -> None:
    """Wait until the disk has these files, or these folders' entries."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
