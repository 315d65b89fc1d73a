"""Check this machine's accelerator, with no download: `make check-accelerator`.

Each part is a process of its own, so that a timed one has the whole device. On a CPU the shapes are small,
and the fused kernels are interpreted. The exit status is 1 if any part fails or runs out of time.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
SECONDS = 570
PEERS = {"rollouts": "transformers_rollouts.py", "update": "pytorch_update.py"}


class Parts:
    def __init__(self) -> None:
        self.failed: list[str] = []
        self._deadline = time.monotonic() + SECONDS
        paths = [ROOT, ROOT / "tests", HERE.parent, *filter(None, [os.environ.get("PYTHONPATH")])]
        self._variables = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
        self._variables |= {
            "HF_HUB_OFFLINE": "1",
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
            "PYTHONUNBUFFERED": "1",
        }

    def run(self, title: str, *command: object, capture: bool = False) -> str | None:
        """Its output, if that is captured; None if it failed."""
        print(f"\n{title}", flush=True)
        output, passed = self._call(title, command, capture, {})
        return output if passed else None

    def run_together(self, title: str, *commands: tuple[object, ...]) -> None:
        """For untimed parts that mostly wait for the compiler. A TPU takes one process at a time."""
        print(f"\n{title}", flush=True)
        sharing = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        with ThreadPoolExecutor(1 if find_spec("libtpu") else len(commands)) as threads:
            for output, _ in threads.map(lambda command: self._call(title, command, True, sharing), commands):
                print(output, end="", flush=True)

    def _call(
        self, title: str, command: tuple[object, ...], capture: bool, variables: dict[str, str]
    ) -> tuple[str, bool]:
        try:
            done = subprocess.run(
                [sys.executable, *map(str, command)],
                env=self._variables | variables,
                stdout=subprocess.PIPE if capture else None,
                text=True,
                timeout=max(1, self._deadline - time.monotonic()),
                check=False,
            )
        except subprocess.TimeoutExpired as late:
            self.failed.append(f"{title} (out of time)")
            return (late.stdout or b"").decode(errors="replace"), False  # bytes, whatever `text` says
        self.failed += [title] * bool(done.returncode)
        return done.stdout or "", not done.returncode


def compare_with_peer(parts: Parts, folder: Path) -> None:
    step = json.loads((folder / "step.json").read_text())
    if not step["device"]:
        print("\nThe PyTorch peer is left out: it needs its CUDA build, and one card that holds this shape.")
        return
    flags = "--random-weights", f"--model={folder}", f"--dtype={step['dtype']}", f"--device={step['device']}"
    for part, script in PEERS.items():
        title = f"PyTorch's {part}, on one device with its share of those episodes"
        output = parts.run(title, HERE.parent / "peers" / script, folder / "turns.json", *flags, capture=True)
        if output:
            seconds = json.loads(output.splitlines()[-1])["seconds"]
            print(f"  {seconds:.2f} s, which is {seconds / step[part]:.2f} times ours")


def main() -> str | None:
    parts, started = Parts(), time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        each_type = [(HERE / "invariants.py", scratch, dtype) for dtype in ("bfloat16", "float32")]
        parts.run_together("The invariants, with fused kernels", *each_type)
        parts.run("Attention in one layer, fused and plain", HERE / "attention_times.py")
        if parts.run("A step with random weights", HERE / "largest_step.py", scratch) is not None:
            compare_with_peer(parts, Path(scratch, "largest"))
    print(f"\nThat took {time.monotonic() - started:.0f} s.")
    return f"Failed: {'; '.join(parts.failed)}" if parts.failed else None


if __name__ == "__main__":
    sys.exit(main())
