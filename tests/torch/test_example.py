import socket
import subprocess
import sys

from tests.problems import ROOT


def test_the_example_runs_under_torchrun():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = ["--master-addr=127.0.0.1", f"--master-port={port}", "--nproc-per-node=2"]
    script = ROOT / "examples" / "torch_redistribute.py"
    command = [sys.executable, "-m", "torch.distributed.run", *launch, script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert "Turned rows into columns" in done.stdout
