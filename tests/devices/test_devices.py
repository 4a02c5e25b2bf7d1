import os
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def build_cpu_environment(count):
    return {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(count)}


def test_sharded_checks_pass_on_four_devices():
    command = [sys.executable, "-m", "pytest", "-q", "tests/devices/sharded_checks.py"]
    result = subprocess.run(
        command, cwd=ROOT, env=build_cpu_environment(4), capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-8000:]


def test_distributed_fit_succeeds_in_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    command = [sys.executable, "-m", "tests.devices.worker", port]
    workers = [
        subprocess.Popen([*command, rank], cwd=ROOT, env=build_cpu_environment(1)) for rank in "01"
    ]
    try:
        assert [worker.wait(timeout=240) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()


def test_concurrent_batched_decompositions_do_not_deadlock():
    command = [sys.executable, "-m", "tests.devices.concurrent_fits"]
    subprocess.run(command, cwd=ROOT, env=build_cpu_environment(2), check=True, timeout=400)
