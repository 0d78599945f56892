"""The `ms-amp` distribution, in memory. accelerate looks for it before it imports `msamp`."""

import os
from importlib.metadata import Distribution
from pathlib import Path

from te_overlay.overrides.msamp.names import VERSION


class MsAmp(Distribution):
    def read_text(self, filename: str) -> str | None:
        fields = f"Name: ms-amp\nVersion: {VERSION}\nSummary: Supplied by te_overlay\n"
        return f"Metadata-Version: 2.1\n{fields}" if filename == "METADATA" else None

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return Path(__file__).parent / path
