"""Runs commands that start vLLM. This file runs in vLLM's environment.

usage: command.py REQUESTS.json, a list of {"command", "answer", "log"}, which take its output and its errors.
"""

import json
import subprocess
import sys
from pathlib import Path

from run_vllm import prepare_for_commands

if __name__ == "__main__":
    prepare_for_commands()
    for request in json.loads(Path(sys.argv[1]).read_text()):
        with Path(request["answer"]).open("w") as answer, Path(request["log"]).open("w") as log:
            subprocess.run(request["command"], stdout=answer, stderr=log)
