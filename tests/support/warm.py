"""Starts Python processes that have imported torch already, which saves each of them 3 to 8 s.

`python warm.py SOCKET SCRIPT ARGUMENT...` acts as `python SCRIPT ARGUMENT...` does. It has a server
fork a process, which takes over its namespaces, folder, variables and streams. Signals go one way
and the exit status the other, so a real launcher can start it as a rank. Linux only.
"""

import atexit
import contextlib
import ctypes
import importlib
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import threading

_PRELOAD = [
    "torch._dynamo",
    "torch.distributed.run",
    "metaopt.checkpoint",
    "metaopt.launch.doctor",
    "metaopt.launch.handover",
    "metaopt.runtime.compose",
    "sklearn.datasets",
    "torchft.coordination",
    "sklearn.model_selection",
]
_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1)

_prefix = []


def warm(*words):
    """Python's arguments for a warm `python WORDS`. With `COLD=1`, for an ordinary one."""
    if not _prefix and sys.platform == "linux" and not os.environ.get("COLD"):
        folder = tempfile.TemporaryDirectory(prefix="warm-")
        path = os.path.join(folder.name, "socket")
        server = subprocess.Popen(
            [sys.executable, "-P", __file__, path],
            env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "RUST_LOG": "error"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        atexit.register(folder.cleanup)
        atexit.register(server.communicate)
        assert server.stdout.readline() == b"ready\n"
        _prefix.extend([__file__, path])
    return [*_prefix, *map(str, words)]


def _ask(path, words):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as line:
        line.connect(path)
        request = [os.getpid(), os.getcwd(), dict(os.environ), words]
        socket.send_fds(line, [json.dumps(request).encode()], [0, 1, 2])
        pid = int(line.recv(32))
        for number in _SIGNALS:
            signal.signal(number, lambda number, _: os.killpg(pid, number))
        code = int(line.recv(32))
    if code < 0:
        with contextlib.suppress(OSError):
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    sys.exit(code)


def _serve(path):
    """Returns only in a forked process, with the request that it is to carry out."""
    import gc
    import select

    for module in _PRELOAD:
        importlib.import_module(module)
    gc.freeze()
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(path)
    listener.listen(64)
    print("ready", flush=True)
    lines = {}
    while True:
        ready = select.select([0, listener, *lines.values()], [], [], 0.02 if lines else None)[0]
        for pid, line in list(lines.items()):
            if gone := line in ready or 0 in ready:  # Whoever asked was killed, or the tests ended.
                os.kill(pid, signal.SIGKILL)
            ended, status = os.waitpid(pid, 0 if gone else os.WNOHANG)
            if ended:
                with contextlib.suppress(OSError), lines.pop(pid):
                    line.send(b"%d" % os.waitstatus_to_exitcode(status))
        if 0 in ready:
            os._exit(0)
        if listener in ready:
            line = listener.accept()[0]
            request, streams, *_ = socket.recv_fds(line, 1 << 20, 3)
            if request and (pid := os.fork()) == 0:
                os.setpgid(0, 0)
                for each in (listener, line, *lines.values()):
                    each.close()
                return (streams, *json.loads(request))
            for stream in streams:
                os.close(stream)
            if request:
                with contextlib.suppress(OSError):
                    os.setpgid(pid, pid)  # Launchers signal a rank's whole process group.
                lines[pid] = line
                with contextlib.suppress(OSError):
                    line.send(b"%d" % pid)


def _become(streams, pid, folder, variables, words):
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    for kind in ("net", "uts", "mnt"):
        if not os.path.samefile(theirs := f"/proc/{pid}/ns/{kind}", f"/proc/self/ns/{kind}"):
            with open(theirs) as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    sys.stdout.reconfigure(line_buffering=True)
    if words[0] == "-m":
        sys.argv = words[1:]
        runpy.run_module(words[1], run_name="__main__")
    else:
        sys.argv = words
        sys.path.insert(0, os.path.dirname(os.path.abspath(words[0])))
        runpy.run_path(words[0], run_name="__main__")


def _run(request):
    """End as Python does, but without taking thousands of modules apart, which costs a second."""
    code = 0
    try:
        _become(*request)
    except SystemExit as stop:
        code = stop.code or 0
        if not isinstance(code, int):
            print(code, file=sys.stderr)
            code = 1
    except BaseException:
        sys.excepthook(*sys.exc_info())
        code = 1
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    os._exit(code)


if __name__ == "__main__":
    if sys.argv[2:]:
        _ask(sys.argv[1], sys.argv[2:])
    _run(_serve(sys.argv[1]))
