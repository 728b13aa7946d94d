"""The parent of one command, which outlives the agent just long enough to clean up.

It runs as a script, started by `COMMAND`, and reads its instructions from standard input. When the command
ends, or anything more arrives there, or that closes because the agent has died, it ends every descendant.
"""

import marshal
import os
import select
import signal
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

if not __package__:
    # Importing the real package would take far longer than most commands do.
    __package__ = "workspace"
    sys.modules[__package__] = type(sys)(__package__)
    sys.modules[__package__].__path__ = [os.path.dirname(__file__)]

from .watch import Watch, open_exactly

GRACE = 1.0
"""Seconds from SIGTERM to SIGKILL."""
COMMAND = (os.path.realpath(sys.executable), "-I", "-S", __file__)
"""The real interpreter, isolated: a command may have written to a virtual environment."""
_PATIENCE = 5.0
_MIN_PAUSE = 0.25
_PAUSE_FACTOR = 30
"""Watching a large workspace takes one part in this many of a core."""
_PR_SET_CHILD_SUBREAPER = 36

Words = Sequence[str | bytes]


def instructions(program: Words, cleanup: Words = (), watch: dict[str, object] | None = None) -> bytes:
    """What to send to a supervisor.

    Args:
        program: Its words. One that is `bytes` becomes the descriptor of a file with that content.
        cleanup: A program to run after it, however it ends.
        watch: The arguments of `Watch`.
    """
    data = marshal.dumps((list(program), list(cleanup), watch))
    return len(data).to_bytes(8) + data


def _receive(size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := os.read(0, size - len(data))):
            sys.exit(126)  # The agent has died.
        data += more
    return data


def _spawn(program: Words) -> int:
    """Start a program. For bubblewrap, the path after `--bind-fd` or `--ro-bind-fd` is opened first.

    Given the path, bubblewrap would follow a link that another command has just put in its place.
    """
    words: list[str] = []
    descriptors, in_options = [], True
    for word in program:
        if isinstance(word, bytes):
            descriptors.append(os.memfd_create("data"))
            os.pwrite(descriptors[-1], word, 0)
        elif in_options and words[-1:] in (["--bind-fd"], ["--ro-bind-fd"]):
            descriptors.append(open_exactly(word))
        else:
            words.append(word)
            in_options = in_options and word != "--"
            continue
        os.set_inheritable(descriptors[-1], True)
        words.append(str(descriptors[-1]))
    child = os.posix_spawn(
        words[0],
        words,
        os.environ,
        file_actions=[(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)],
        setpgroup=0,
        setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),
    )
    for descriptor in descriptors:
        os.close(descriptor)
    return child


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


def _run(program: Words, may_go_on: Callable[[], bool] | None) -> int:
    if sys.platform == "linux":
        import ctypes

        # Orphans become our children rather than init's, even those that have left the process group.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signals, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda *_: None)
    child = _spawn(program)
    codes: dict[int, int] = {}
    check_at = time.monotonic() + _MIN_PAUSE
    while child not in codes:
        wait = max(check_at - time.monotonic(), 0) if may_go_on else None
        ready = select.select([0, signals], [], [], wait)[0]
        if 0 in ready or (ready and set(os.read(signals, 512)) != {signal.SIGCHLD}):
            break
        if may_go_on and (began := time.monotonic()) >= check_at:
            if not may_go_on():
                break
            check_at = began + max(_MIN_PAUSE, (time.monotonic() - began) * _PAUSE_FACTOR)
        codes.clear()
        _reap(codes)
    _end_all(child, codes)
    code = codes.get(child, -signal.SIGKILL)
    return code if code >= 0 else 128 - code


def _main() -> int:
    program, cleanup, watched = marshal.loads(_receive(int.from_bytes(_receive(8))))
    try:
        if watched is None:
            return _run(program, None)
        watch = Watch(**watched)
        try:
            return _run(program, watch.check)
        finally:
            watch.check()
            if cleanup:
                os.waitpid(_spawn(cleanup), 0)
    except OSError as error:
        print(f"The command couldn't run: {error}", file=sys.stderr)
        return 126


if __name__ == "__main__":
    sys.exit(_main())
