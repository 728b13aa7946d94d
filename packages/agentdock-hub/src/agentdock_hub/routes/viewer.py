"""What one reviewer may see."""

from collections.abc import Mapping
from dataclasses import dataclass

from ..access.reviewers import Reviewer
from ..attached.sources import Source
from ..projects import EVERY, is_attached


@dataclass(frozen=True, slots=True, kw_only=True)
class Viewer:
    reviewer: Reviewer
    sources: Mapping[str, Source]
    """Attached agents' namespaces, by project."""

    def sees(self, project: str) -> bool:
        if is_attached(project):
            return project in self.sources
        return EVERY in self.reviewer.projects or project in self.reviewer.projects

    def scopes(self, project: str = "") -> list[str]:
        """The indexes to read for one project, or by default for all that the reviewer sees."""
        if project:
            return [project] if self.sees(project) else []
        own = self.reviewer.projects
        return [*([EVERY] if EVERY in own else set(own)), *self.sources]
