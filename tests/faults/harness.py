"""Ways to make a real process fail: kills at random moments, resource limits, damaged files."""

import atexit
import json
import random
import resource
import signal
import subprocess
import sys
from functools import cache

from tests.helpers import REPOSITORY

# Runs each command that it is sent in a fork, so that the heavy imports are paid for once.
SERVER = """
import json, os, resource, signal, sys
import cli

def die_at(count):
    def hook(event, arguments):
        nonlocal count
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if writes or event in ("os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.link"):
            count -= 1
            if count < 0:
                os.kill(os.getpid(), signal.SIGKILL)
    sys.addaudithook(hook)

for words, kill_at, largest_file in map(json.loads, sys.stdin):
    if not os.fork():
        if largest_file is not None:
            resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, largest_file))
        if kill_at is not None:
            die_at(kill_at)
        try:
            cli.main(words)
        except SystemExit as leaving:
            os._exit(leaving.code)
    print("\\nstatus", os.waitstatus_to_exitcode(os.wait()[1]))
"""


@cache
def _server(modules):
    command = [sys.executable, "-u", "-c", f"import {modules}\n{SERVER}"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    server = subprocess.Popen(command, cwd=REPOSITORY, text=True, **pipes)
    atexit.register(server.communicate)
    return server


def forked(words, modules, kill_at=None, largest_file=None):
    """The command's exit status and all its output, from a process that has imported `modules`.

    It dies by SIGKILL just before its `kill_at`-th change to the file system, and finds the disk
    full once a file has `largest_file` bytes.
    """
    server, output = _server(modules), ""
    print(json.dumps([[*map(str, words)], kill_at, largest_file]), file=server.stdin, flush=True)
    for line in server.stdout:
        if line.startswith("status "):
            return int(line.split()[1]), output
        output += line
    raise AssertionError(output)


def killed_at_random(words, modules, moments, rounds, first=0):
    """Yield after each of `rounds` attempts at the command, each starting from what was left."""
    statuses = []
    for moment in sorted(random.Random(0).sample(range(first, moments), rounds)):
        status, output = forked(words, modules, kill_at=moment)
        assert status in (0, -signal.SIGKILL), output
        statuses.append(status)
        yield
    assert -signal.SIGKILL in statuses


def limited(kind, size):
    return lambda: resource.setrlimit(kind, (size, size))


def damage(path, how):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.unlink()
    if how != "deleted":
        path.write_bytes(content if how == "flipped" else content[: len(content) // 2])
