"""Memory for a case of a suite."""

import shutil
from pathlib import Path

from ..memory import PROMPT_CHARS, Kind, Memory


class ScratchMemory(Memory):
    """A copy in `folder`, so neither the user nor another case gets what is written to it."""

    def __init__(self, real: Memory, folder: Path) -> None:
        self.workspace, self.folder = real.workspace, folder
        for kind in PROMPT_CHARS:
            if (file := real.path(kind)).is_file():
                shutil.copyfile(file, self.path(kind))

    def path(self, kind: Kind) -> Path:
        return self.folder / f"{kind}.md"
