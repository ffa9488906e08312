"""Starts a server and asks it with OpenAI's client. This file runs in vLLM's environment.

usage: client.py REQUESTS.json, a list of {"command", "answer", "log", and "messages" or "text"}.
"""

import json
import socket
import subprocess
import sys
import time
from pathlib import Path

import openai
from run_vllm import prepare_for_commands


def ask(client, request):
    model = client.models.list().data[0].id
    if "text" in request:
        return {"embedding": client.embeddings.create(model=model, input=request["text"]).data[0].embedding}
    options = {"model": model, "messages": request["messages"], "temperature": 0, "max_tokens": 12}
    whole = client.chat.completions.create(**options).choices[0].message.content
    chunks = client.chat.completions.create(**options, stream=True)
    return {"whole": whole, "pieces": [chunk.choices[0].delta.content or "" for chunk in chunks]}


def run(request):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = request["command"]
    split = command.index("--") if "--" in command else len(command)
    with Path(request["log"]).open("w") as log:
        server = subprocess.Popen([*command[:split], "--port", str(port), *command[split:]], stdout=log, stderr=log)
    try:
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
        while server.poll() is None:
            try:
                return Path(request["answer"]).write_text(json.dumps(ask(client, request)))
            except (openai.APIConnectionError, openai.InternalServerError):  # llama.cpp answers 503 while it loads.
                time.sleep(1)
    finally:
        server.terminate()
        server.wait()


def main():
    prepare_for_commands()
    for request in json.loads(Path(sys.argv[1]).read_text()):
        run(request)


if __name__ == "__main__":
    main()
