"""Ways to make a real process fail: kills at random moments, and resource limits."""

import random
import resource
import signal
import subprocess
import sys

from tests.helpers import REPOSITORY

# Runs a command in forks that die by SIGKILL just before their n-th change to the file system.
# One fork follows another on the same output, so each also starts from what the last one left.
KILLER = """
import os, signal, sys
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

for line in sys.stdin:
    if not os.fork():
        die_at(int(line))
        try:
            cli.main(sys.argv[1:])
        except SystemExit as leaving:
            os._exit(leaving.code)
    print("status", os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


def killed_at_random(words, modules, moments, rounds):
    """Yield after each of `rounds` attempts at the command. `modules` are imported just once."""
    program = f"import {modules}\n{KILLER}"
    command, chance = [sys.executable, "-c", program, *map(str, words)], random.Random(0)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=REPOSITORY, **pipes) as killer:
        statuses = []
        for moment in sorted(chance.sample(range(moments), rounds)):
            print(moment, file=killer.stdin, flush=True)
            statuses.append(
                int(next(line for line in killer.stdout if line.startswith("status "))[7:])
            )
            yield
        killer.stdin.close()
    assert -signal.SIGKILL in statuses and set(statuses) <= {0, -signal.SIGKILL}


def limited(kind, size):
    return lambda: resource.setrlimit(kind, (size, size))
