"""What the first release offered still works. `record.py` says where the fixtures come from."""

from pathlib import Path

FIXTURES = Path(__file__).parents[1] / "fixtures/release-1"
