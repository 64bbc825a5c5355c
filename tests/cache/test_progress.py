import io
import re
import sys

from cache import progress as module
from cache.progress import progress, say


def test_a_log_gets_whole_plain_lines(monkeypatch, capsys):
    monkeypatch.setattr(module, "SECONDS_BETWEEN_LOG_LINES", 1e-9)
    for _ in progress(range(2), what="Outer", unit="things"):
        for _ in progress(range(1), what="Inner", unit="things"):
            say("A message.")
    lines = capsys.readouterr().err.removesuffix("\n").split("\n")
    assert [line[:5] for line in lines] == ["A mes", "Inner", "Outer"] * 2
    assert all(re.fullmatch(r"A message\.|\w+: +\d+% \d/\d \[[ -~]+\]", line) for line in lines)


def test_a_message_does_not_bring_out_the_bar_of_short_work(monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    with progress(what="Short", unit="things", total=2):
        say("A message.")
    assert terminal.getvalue().split() == ["A", "message."]
