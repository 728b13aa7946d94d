"""The tools that touch the machine: files, search, code, commands and the browser."""

from .browser import Browser
from .code import code_tools
from .disk import write_atomically
from .files import file_tools
from .paths import Workspace
from .previews import preview
from .search import search_tools
from .shell import Shell

__all__ = [
    "Browser",
    "Shell",
    "Workspace",
    "code_tools",
    "file_tools",
    "preview",
    "search_tools",
    "write_atomically",
]
