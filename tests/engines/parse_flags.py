"""Gives command lines to vLLM's own parser. This file runs in vLLM's environment.

usage: parse_flags.py REQUESTS.json, a list of {"words", "answer"}. Each answer says whether the words were accepted.
"""

import json
import sys
from pathlib import Path

from run_vllm import prepare_for_commands

if __name__ == "__main__":
    prepare_for_commands()
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser, serve = FlexibleArgumentParser(), ServeSubcommand()
    serve.subparser_init(parser.add_subparsers(dest="subparser"))
    for request in json.loads(Path(sys.argv[1]).read_text()):
        try:
            serve.validate(parser.parse_args(request["words"]))
            accepted = True
        except (SystemExit, Exception):
            accepted = False
        Path(request["answer"]).write_text(json.dumps({"accepted": accepted}))
