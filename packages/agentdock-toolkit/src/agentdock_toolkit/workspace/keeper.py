"""The parent of one command, which outlives the agent just long enough to clean up.

It runs as a script, started by `command`. When the command ends, or anything more arrives on standard input,
or that closes because the agent has died, it ends every descendant.
"""

import fcntl
import os
import select
import signal
import stat
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress

GRACE = 1.0
"""Seconds from SIGTERM to SIGKILL."""
_SCRIPT = (os.path.realpath(sys.executable), "-I", "-S", __file__)
"""The real interpreter, isolated: a command may have written to a virtual environment."""
_PATIENCE = 5.0
_PR_SET_CHILD_SUBREAPER = 36


def command(words: Sequence[str], reserved: Sequence[str] = (), watched: Sequence[str] = ()) -> list[str]:
    """How to run a program under a keeper."""
    return [*_SCRIPT, *reserved, "--", *watched, "--", *words]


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
    with suppress(OSError):  # Another keeper needs it, or the user has filled it.
        fcntl.flock(folder, fcntl.LOCK_UN)
        fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if is_placeholder(status := os.fstat(folder)) and os.path.samestat(status, os.lstat(path)):
            os.rmdir(path)
    os.close(folder)


@contextmanager
def _watching(folder: str, *names: str) -> Iterator[None]:
    """Afterwards, set aside what has taken one of the names in the folder, in any letter case."""
    rights, before = os.stat(folder).st_mode & stat.S_IRWXU, set(os.listdir(folder))
    yield
    # The command may have locked the folder, which would keep the placeholders there too.
    if (mode := stat.S_IMODE(os.stat(folder).st_mode)) | rights != mode:
        os.chmod(folder, mode | rights)
    for name in os.listdir(folder):
        if name.lower() in names and name not in before:
            aside = f"{name}.unapproved-{os.urandom(4).hex()}"
            with suppress(FileNotFoundError, BrokenPipeError):  # Another keeper was first, or the agent died.
                os.rename(f"{folder}/{name}", f"{folder}/{aside}")
                print(f"[Creating {name} needs approval, so it was moved to {aside}.]", flush=True)


def _with_descriptors(program: list[str]) -> list[str]:
    """Open the path after each `--bind-fd` or `--ro-bind-fd` of bubblewrap, and put its descriptor there.

    Given the path, bubblewrap would follow a link that another command has just put in its place.
    `--ro-bind-data` is followed by a size, and gets that many bytes of standard input.
    """
    words, index = list(program), 0
    while (index := index + 1) < len(words) and words[index] != "--":
        if words[index] == "--ro-bind-data":
            words[index + 1] = str(_received(int(words[index + 1])))
        elif words[index] in ("--bind-fd", "--ro-bind-fd"):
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


def _received(size: int) -> int:
    file = os.memfd_create("data", 0)
    while size and (data := os.read(0, min(size, 1 << 16))):
        size -= os.write(file, data)
    os.lseek(file, 0, os.SEEK_SET)
    return file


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
        with suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
            if int(file.read().rpartition(b")")[2].split()[1]) == os.getpid():
                children.append(int(name))
    return children


def _send(number: int, targets: list[int]) -> None:
    for target in targets:
        with suppress(OSError):
            os.kill(target, number)


def _end_all(leader: int, codes: dict[int, int]) -> None:
    began = time.monotonic()
    _send(signal.SIGTERM, [-leader])
    if _reap(codes):
        _send(signal.SIGTERM, [child for child in _children() if os.getpgid(child) != leader])
    while _reap(codes) and (waited := time.monotonic() - began) < _PATIENCE:
        # The children of each one that dies become ours, and are found in the next round.
        if waited > GRACE:
            _send(signal.SIGKILL, [-leader, *_children()])
        time.sleep(0.005)
    _send(signal.SIGKILL, [-leader])


def _run(program: list[str]) -> int:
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
        program[0],
        program,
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
    first = arguments.index("--")
    second = arguments.index("--", first + 1)
    held = {path: _reserve(path) for path in arguments[:first]}
    watched = arguments[first + 1 : second]
    try:
        with _watching(*watched) if watched else nullcontext():
            return _run(_with_descriptors(arguments[second + 1 :]))
    except OSError as error:
        print(f"The command couldn't run: {error}", file=sys.stderr)
        return 126
    finally:
        for path, folder in held.items():
            if folder is not None:
                _release(path, folder)


if __name__ == "__main__":
    sys.exit(_main(sys.argv[1:]))
