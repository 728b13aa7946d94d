"""The tools that touch the machine: files, search, code, commands and the browser."""

from .disk import write_atomically
from .files import file_tools
from .paths import Workspace
from .search import search_tools

__all__ = ["Workspace", "file_tools", "search_tools", "write_atomically"]
