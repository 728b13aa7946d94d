"""The parent of one command, which outlives the agent just long enough to clean up.

It runs as a script: `keeper.py RESERVED... -- PROGRAM ARGUMENT...`. When the command ends, or anything
arrives on standard input, or that closes because the agent has died, it ends every descendant.
"""

import fcntl
import os
import select
import signal
import stat
import sys
import time

COMMAND = (os.path.realpath(sys.executable), "-I", "-S", __file__)
"""The real interpreter, isolated: a command may have written to a virtual environment."""
GRACE = 1.0
"""Seconds from SIGTERM to SIGKILL."""
_PATIENCE = 5.0
_PR_SET_CHILD_SUBREAPER = 36


def is_placeholder(status: os.stat_result) -> bool:
    """Whether a keeper made this folder. The sticky bit, on a folder that isn't shared, is its mark."""
    return stat.S_ISDIR(status.st_mode) and status.st_mode & 0o1002 == 0o1000


def _reserve(path: str) -> int | None:
    """Give a missing path an empty folder to mount on. Keepers share it, and the last one removes it."""
    while True:
        try:
            os.mkdir(path, 0o1755)
        except FileExistsError:
            pass
        except OSError:
            return None  # The command has no right to create it either.
        try:
            folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            fcntl.flock(folder, fcntl.LOCK_SH)
            if os.path.samestat(os.fstat(folder), os.lstat(path)):
                return folder
        except FileNotFoundError:
            continue  # Another keeper has just removed it.
        except OSError:
            return None


def _release(path: str, folder: int) -> None:
    try:
        fcntl.flock(folder, fcntl.LOCK_UN)
        fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if is_placeholder(status := os.fstat(folder)) and os.path.samestat(status, os.lstat(path)):
            os.rmdir(path)
    except OSError:
        pass  # Another keeper needs it, or the user has filled it.
    os.close(folder)


def _with_descriptors(command: list[str]) -> list[str]:
    """Open the path after each `--bind-fd` or `--ro-bind-fd` of bubblewrap, and put its descriptor there.

    Given the path, bubblewrap would follow a link that another command has just put in its place.
    """
    words, index = list(command), 0
    while (index := index + 1) < len(words) and words[index] != "--":
        if words[index] in ("--bind-fd", "--ro-bind-fd"):
            path = words[index + 1]
            try:
                descriptor = os.open(path, os.O_PATH)
            except FileNotFoundError:
                del words[index : index + 3]
                index -= 1
                continue
            if os.readlink(f"/proc/self/fd/{descriptor}") != path:
                raise OSError(f"{path} has just changed. Try again.")
            os.set_inheritable(descriptor, True)
            words[index + 1] = str(descriptor)
    return words


def _reap(codes: dict[int, int]) -> bool:
    """Collect the children that have ended, and say whether any are left."""
    try:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            codes[ended[0]] = os.waitstatus_to_exitcode(ended[1])
    except ChildProcessError:
        return False
    return True


def _children() -> list[int]:
    children = []
    for name in filter(str.isdigit, os.listdir("/proc") if sys.platform == "linux" else ()):
        try:
            with open(f"/proc/{name}/stat", "rb") as file:
                if int(file.read().rpartition(b")")[2].split()[1]) == os.getpid():
                    children.append(int(name))
        except (OSError, IndexError):
            continue
    return children


def _send(number: int, targets: list[int]) -> None:
    for target in targets:
        try:
            os.kill(target, number)
        except OSError:
            continue


def _end_all(command: int, codes: dict[int, int]) -> None:
    began = time.monotonic()
    _send(signal.SIGTERM, [-command])
    if _reap(codes):
        _send(signal.SIGTERM, [child for child in _children() if os.getpgid(child) != command])
    while _reap(codes) and (waited := time.monotonic() - began) < _PATIENCE:
        # The children of each one that dies become ours, and are found in the next round.
        if waited > GRACE:
            _send(signal.SIGKILL, [-command, *_children()])
        time.sleep(0.005)
    _send(signal.SIGKILL, [-command])


def _run(command: list[str]) -> int:
    if sys.platform == "linux":
        import ctypes

        # Orphans become our children rather than init's, even those that have left the process group.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signals, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda *_: None)
    child = os.posix_spawn(
        command[0],
        command,
        os.environ,
        file_actions=[(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)],
        setpgroup=0,
        setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),
    )
    codes: dict[int, int] = {}
    while child not in codes:
        if 0 in select.select([0, signals], [], [])[0] or set(os.read(signals, 512)) != {signal.SIGCHLD}:
            break
        codes.clear()
        _reap(codes)
    _end_all(child, codes)
    code = codes.get(child, -signal.SIGKILL)
    return code if code >= 0 else 128 - code


def _main(arguments: list[str]) -> int:
    divide = arguments.index("--")
    held = {path: _reserve(path) for path in arguments[:divide]}
    try:
        return _run(_with_descriptors(arguments[divide + 1 :]))
    except OSError as error:
        print(f"The command couldn't start: {error}", file=sys.stderr)
        return 126
    finally:
        for path, folder in held.items():
            if folder is not None:
                _release(path, folder)


if __name__ == "__main__":
    sys.exit(_main(sys.argv[1:]))
