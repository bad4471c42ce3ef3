"""Run the speed benchmarks that need no external data: python benchmarks/speed.py."""

import subprocess
import sys
from pathlib import Path

for suite_name in ("core", "diagnosis", "decisions", "torch", "start"):
    print(f"\n{suite_name}\n", flush=True)
    script_path = Path(__file__).with_name(f"{suite_name}_speed.py")
    subprocess.run([sys.executable, script_path], check=True)
