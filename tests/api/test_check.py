"""`lorakit check`."""

import pytest

from lorakit.api import check
from lorakit.api.cli import main


@pytest.mark.slow
def test_every_trial_passes_on_the_cpu(capsys):
    assert main(["check", "--device", "cpu"]) == 0
    table = capsys.readouterr().out
    for name in (
        "versions",
        "FSDP2, fp32",
        "tensor parallel, fp32",
        "FSDP2, fp16",
        "4 bits",
        "resume",
        "hang",
    ):
        assert f"| {name} | ok |" in table


def test_failure_is_a_row_and_the_exit_status_and_the_rest_still_runs(monkeypatch, capsys):
    monkeypatch.setattr(check, "_trials", lambda *_: [("broken", lambda: 1 / 0), ("next", str)])
    assert main(["check", "--device", "cpu"]) == 1
    table = capsys.readouterr().out
    assert "| broken | FAILED |" in table and "ZeroDivisionError" in table and "| next | ok |" in table
