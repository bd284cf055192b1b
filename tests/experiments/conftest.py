import subprocess
import sys
import time

import psutil
import pytest

from fastrl.cli import main


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, code=0):
        try:
            exit_code = main(list(map(str, arguments)))
        except SystemExit as stop:
            exit_code = stop.code
        output = capsys.readouterr()
        assert exit_code == code, output
        return output.out + output.err

    return run


@pytest.fixture
def interrupt(tmp_path):
    """Starts `fastrl`, and signals it once `is_ready`. Its children must end with it."""

    def run(arguments, is_ready, number, *, meanwhile=lambda: None):
        command = [sys.executable, "-P", "-m", "fastrl", *map(str, arguments)]
        with (tmp_path / "output").open("w+") as output:
            process = subprocess.Popen(command, cwd=tmp_path, stdout=output, stderr=output)
            try:
                deadline = time.monotonic() + 300
                while not is_ready():
                    assert process.poll() is None, (tmp_path / "output").read_text()
                    assert time.monotonic() < deadline
                    time.sleep(0.01)
                children = psutil.Process(process.pid).children()
                meanwhile()
                process.send_signal(number)
                code = process.wait(120)
            finally:
                process.kill()
                process.wait()
        assert children
        deadline = time.monotonic() + 20
        while any(map(_is_alive, children)):
            assert time.monotonic() < deadline
            time.sleep(0.05)
        return code, (tmp_path / "output").read_text()

    return run


def _is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
