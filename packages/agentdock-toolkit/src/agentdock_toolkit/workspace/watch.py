"""What a supervisor does about protected files that appear while its sandboxed command runs.

Only what exists can be made read-only, so these are renamed instead.
"""

import os
import stat
from contextlib import suppress

from .protection import SET_ASIDE, Listings, Scan, announce_command, existing, link_target, runs_nothing

_MAX_ROUNDS = 100


class Watch:
    """Made before the command starts.

    Args:
        tops: The folders that the command may write, the workspace first.
        listings: From the scan that the sandbox was built on.
        places: The paths that are protected, whatever their names.
        known: Each protected path that this scan found, with its target if it is a link.
        covered: The paths on which the sandbox has a mount.
    """

    def __init__(
        self,
        tops: list[str],
        listings: Listings,
        places: list[str],
        known: dict[str, str],
        covered: list[str],
    ) -> None:
        self._tops, self._places, self._known = tops, places, known
        self._scan = Scan(listings, lambda *_: set())
        self._set_aside: set[str] = set()
        announce_command(tops[0])
        # While a file is held open, no other can get its number.
        self._covered = {path: os.fstat(open_exactly(path)) for path in covered}
        self._lost: set[str] = set()
        if new := self._new([*self._scan.run(tops).protected, *existing(places)]):
            raise OSError(f"{self._name(new[0])} has just changed. Try again.")

    def check(self) -> bool:
        """Rename what needs approval, and say whether the command may go on."""
        may_go_on, earlier = self._covers_hold(), set(self._set_aside)
        for _ in range(_MAX_ROUNDS):
            found = self._scan.run(self._tops)
            # A command could lock a folder to hide what it holds.
            unlocked = [folder for folder in self._new(found.unreadable) if _unlock(folder)]
            git = [path for path in self._new(found.git) if not runs_nothing(path)]
            new = sorted({*git, *self._new([*found.protected, *existing(self._places)])}, reverse=True)
            if not [path for path in new if self._rename(path)] and not unlocked:
                break
            if may_go_on and not earlier.isdisjoint(path.casefold() for path in new):
                _say("The command is ended, since it keeps creating protected files.")
                may_go_on = False
        return may_go_on

    def _covers_hold(self) -> bool:
        """Only a program outside can remove or replace a covered file, and its mount goes with it."""
        for path, status in list(self._covered.items()):
            try:
                if os.path.samestat(status, current := os.lstat(path)):
                    continue
            except OSError:
                self._lost.add(path)
                self._known = {p: to for p, to in self._known.items() if not f"{p}/".startswith(f"{path}/")}
                continue
            self._covered[path] = current
            _say(
                f"{self._name(path)} was replaced, so the sandbox no longer covers it. The command is ended."
            )
            return False
        return True

    def _new(self, paths: list[str]) -> list[str]:
        # What changes in a folder that is covered is the user's own work.
        covered = tuple(f"{path}/" for path in self._covered if path not in self._lost)
        return [p for p in paths if not p.startswith(covered) and self._known.get(p) != link_target(p)]

    def _rename(self, path: str) -> bool:
        folder, name = os.path.split(path)
        aside = f"{name}{SET_ASIDE}{os.urandom(4).hex()}"
        try:
            _unlock(folder)
            descriptor = open_exactly(folder)
            try:
                os.rename(name, aside, src_dir_fd=descriptor, dst_dir_fd=descriptor)
            finally:
                os.close(descriptor)
        except OSError:
            return False  # It has gone, or its folder has moved and the next scan finds it.
        self._set_aside.add(path.casefold())
        _say(f"Creating {self._name(path)} needs approval, so it was moved to {aside}.")
        return True

    def _name(self, path: str) -> str:
        return path.removeprefix(f"{self._tops[0]}/")


def open_exactly(path: str) -> int:
    """A descriptor for the path, unless a link has taken its place or that of a folder above it."""
    with suppress(FileNotFoundError):
        descriptor = os.open(path, os.O_PATH)
        if os.readlink(f"/proc/self/fd/{descriptor}") == path:
            return descriptor
        os.close(descriptor)
    raise OSError(f"{path} has just changed. Try again.")


def _unlock(folder: str) -> bool:
    """Give the owner all rights to a folder, and say whether any were missing."""
    with suppress(OSError):
        descriptor = open_exactly(folder)
        try:
            if (mode := stat.S_IMODE(os.fstat(descriptor).st_mode)) & stat.S_IRWXU != stat.S_IRWXU:
                os.chmod(f"/proc/self/fd/{descriptor}", mode | stat.S_IRWXU)
                return True
        finally:
            os.close(descriptor)
    return False


def _say(text: str) -> None:
    with suppress(OSError):  # The agent has died.
        os.write(1, os.fsencode(f"[{text}]\n"))
