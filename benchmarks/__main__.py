"""Runs the CPU speed benchmarks sequentially, each in a separate process.

python -m benchmarks --data=DATA_DIRECTORY --peers=PEERS_DIRECTORY
"""

import subprocess
import sys

MODULES = """photos cutouts features server scores optional_metrics host superpixels bsfe training
functional"""

for module in MODULES.split():
    print(f"\n## {module}\n", flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.{module}", *sys.argv[1:]], check=True)
