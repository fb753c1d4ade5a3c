import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[3]
PROGRAM = """
from actors.rpc import ActorOptions, spawn

class Counter:
    def __init__(self, start: int) -> None: ...
    def add(self, amount: int) -> int: return amount

class Clock:
    def now(self) -> float: return 0

async def main() -> None:
    counter = spawn(Counter, ActorOptions(), 0)
    total: int = await counter.call(Counter.add, 1)
    total = counter.with_retries().call(Counter.add, amount=1).result()
    spawn(Counter, ActorOptions())  # wrong
    counter.call(Counter.ad, 1)  # wrong
    counter.call(Counter.add)  # wrong
    counter.call(Counter.add, "1")  # wrong
    counter.call(Clock.now)  # wrong
    text: str = await counter.call(Counter.add, 1)  # wrong
    text = counter.call(Counter.add, 1).result()  # wrong
"""


def test_mypy_checks_a_calls_method_arguments_and_result(tmp_path):
    program = tmp_path / "program.py"
    program.write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", f"--cache-dir={tmp_path}", program]
    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout

    found = {int(line) for line in re.findall(r"program\.py:(\d+): error", report)}
    wrong = {number for number, line in enumerate(PROGRAM.split("\n"), 1) if "# wrong" in line}
    assert found == wrong, report
